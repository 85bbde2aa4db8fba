"""What only a process inside the cluster can do, and so a deputy does for a Ray Client."""

from collections.abc import Callable
from typing import Any

import ray
import ray.experimental


class ClientProxy:
    def run(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return operation(*args, **kwargs)


def locations(references: list[Any]) -> list[list[str]]:
    found = ray.experimental.get_object_locations(references)
    return [found.get(it, {}).get("node_ids", []) for it in references]


def run_generator(generator: Callable[..., Any], options: dict[str, Any], *args: Any) -> list[Any]:
    return yielded(ray.remote(generator).options(**options).remote(*args))


def yielded(results: Any) -> list[Any]:
    """Of a task that yields None last. If it failed, Ray gives its error in that place."""
    *references, last = results
    ray.get(last)
    return references


def call_method(dataset: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(dataset, name)(*args, **kwargs)


def executed(dataset: Any) -> list[tuple[Any, int, int]]:
    bundles = dataset.materialize().iter_internal_ref_bundles()
    return [it for bundle in bundles for it in blocks_in(bundle)]


def blocks_in(bundle: Any) -> list[tuple[Any, int, int]]:
    """The reference, rows and bytes of each."""
    pairs = zip(bundle.block_refs, bundle.metadata, strict=True)
    return [(reference, it.num_rows, it.size_bytes or 0) for reference, it in pairs]
