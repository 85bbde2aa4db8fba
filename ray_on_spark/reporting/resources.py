"""How much of each resource is in use now."""

from __future__ import annotations

from collections.abc import Iterable

from ray_on_spark_server.nodes import Node

from ..autoscaler.request import is_synthetic
from ..control.load import Load, RayNode
from ..sizing.plan import ON_WORKER
from .status import STORE, Usage


def resources_of(nodes: Iterable[RayNode]) -> dict[str, Usage]:
    sums: dict[str, Usage] = {}
    for node in nodes:
        for name, total in node.total.items():
            if not (name.startswith("node:") or name == ON_WORKER or is_synthetic(name)):
                so_far = sums.get(name, Usage(0, 0))
                used = total - node.available.get(name, 0)
                sums[name] = Usage(round(so_far.used + used, 4), so_far.total + total)
    return dict(sorted(sums.items()))


def resources_of_cluster(load: Load, head: Node | None) -> dict[str, Usage]:
    """The head's store is left out: no worker's objects can go there when theirs are full."""
    workers = [it for key, it in load.nodes.items() if not head or key != head.ray_node_id]
    return (
        resources_of(load.nodes.values()) | {STORE: resources_of(workers).get(STORE, Usage(0, 0))}
        if load.nodes
        else {}
    )
