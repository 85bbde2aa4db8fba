"""Operations that need a process inside the cluster, and the actor that runs them for a client.

Under Ray Client, a process cannot run a generator task, execute a Dataset or locate an object.
`remote_calls.in_cluster` then calls these functions in a `ClientProxy` on the head.
"""

from collections.abc import Callable
from typing import Any

import ray
import ray.experimental


class ClientProxy:
    def run(self, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return operation(*args, **kwargs)


def locations(references: list[Any]) -> list[list[str]]:
    """For each object, the ids of the nodes that have a copy."""
    found = ray.experimental.get_object_locations(references)
    return [found.get(it, {}).get("node_ids", []) for it in references]


def run_generator(generator: Callable[..., Any], options: dict[str, Any], *args: Any) -> list[Any]:
    """Runs a generator as a Ray task to its end, and returns references to what it yielded."""
    return yielded(ray.remote(generator).options(**options).remote(*args))


def yielded(results: Any) -> list[Any]:
    """The references from a task that yields None last. Raises if an error is in that place."""
    *references, last = results
    ray.get(last)
    return references


def call_method(dataset: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(dataset, name)(*args, **kwargs)


def executed(dataset: Any) -> list[tuple[Any, int, int]]:
    """Runs the Dataset, and returns `blocks_in` of all its bundles."""
    bundles = dataset.materialize().iter_internal_ref_bundles()
    return [it for bundle in bundles for it in blocks_in(bundle)]


def blocks_in(bundle: Any) -> list[tuple[Any, int, int]]:
    """The reference, the rows and the bytes of each block in one of Ray Data's bundles."""
    pairs = zip(bundle.block_refs, bundle.metadata, strict=True)
    return [(reference, it.num_rows, it.size_bytes or 0) for reference, it in pairs]
