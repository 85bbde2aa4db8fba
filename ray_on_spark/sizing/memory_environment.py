"""Environment variables that keep a container's processes within the memory that `costs` counts."""

from __future__ import annotations

from collections.abc import Collection

from ..node.ray_compat.worker_wrapper import STORE_SIZE
from .container import Container
from .costs import spill_workers
from .plan import NodeShape


def for_node(container: Container | None, shape: NodeShape, but: Collection[str]) -> dict[str, str]:
    """The variables for a Ray node, without those in `but`, which the user has set."""
    if container is None:
        return {}
    variables = {"RAY_max_io_workers": str(spill_workers(shape.cpus))}
    if container.sums_rss:
        variables[STORE_SIZE] = str(shape.object_store_memory)
    if container.virtual_ratio:
        variables["MALLOC_ARENA_MAX"] = "1"  # each further arena maps 64 MiB
    variables |= for_sparks_python(container)
    return {name: value for name, value in variables.items() if name not in but}


def for_sparks_python(container: Container | None) -> dict[str, str]:
    # Arrow's allocator otherwise maps a GiB at a time.
    return {"MIMALLOC_ARENA_RESERVE": "32M"} if container and container.virtual_ratio else {}
