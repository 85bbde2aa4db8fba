"""Ray's resource usage and pending demand at one moment, as the GCS reports them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..autoscaler.request import COMPUTE, Request
from ..sizing.plan import NodeShape

# How many there are of each request.
Requests = dict[Request, int]
# What the inventory found on each worker that answered, by Ray's id of the worker.
Tallies = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class PlacementGroup:
    """A placement group that Ray has not placed yet."""

    strategy: str
    bundles: Requests

    def needs(self) -> Requests:
        """The requests that must each fit on one node. STRICT_PACK makes all bundles one."""
        if self.strategy != "STRICT_PACK":
            return self.bundles
        total: dict[str, float] = {}
        for bundle, count in self.bundles.items():
            for name, amount in bundle.resources:
                total[name] = total.get(name, 0) + amount * count
        rules = tuple(dict.fromkeys(rule for bundle in self.bundles for rule in bundle.rules))
        return {Request(tuple(sorted(total.items())), rules): 1}


@dataclass(frozen=True)
class RayNode:
    total: dict[str, float]
    available: dict[str, float]
    idle_seconds: float
    labels: dict[str, str]

    @property
    def has_reservations(self) -> bool:
        """Whether tasks, actors or placement groups have some of its CPUs or GPUs."""
        return any(map(self.reserved, COMPUTE))

    def reserved(self, resource: str) -> float:
        return max(0, self.total.get(resource, 0) - max(0, self.available.get(resource, 0)))


@dataclass(frozen=True)
class Load:
    """What Ray has and what it is waiting for.

    `nodes` are the live nodes, by Ray's id. `requests` are the pending tasks and actors.
    `constraints` are what `request_resources` has asked for, whether or not it is met.
    """

    nodes: dict[str, RayNode] = field(default_factory=dict)
    requests: Requests = field(default_factory=dict)
    placement_groups: list[PlacementGroup] = field(default_factory=list)
    constraints: Requests = field(default_factory=dict)

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> Load:
        """From the plain data that the head proxy sends."""
        return cls(
            {
                ray_node_id: RayNode(it["total"], it["available"], it["idle_seconds"], it["labels"])
                for ray_node_id, it in plain["nodes"].items()
            },
            _by_shape(plain["requests"]),
            [
                PlacementGroup(group["strategy"], _by_shape(group["bundles"]))
                for group in plain["placement_groups"]
            ],
            _by_shape(plain["constraints"]),
        )

    def is_in_use(self) -> bool:
        """Whether a task or an actor holds any resource."""
        return any(
            node.available.get(name, 0) < total
            for node in self.nodes.values()
            for name, total in node.total.items()
            if name != "object_store_memory"
        )

    def idle_seconds(self, ray_node_id: str | None) -> float:
        """0 for a node that has work or objects, and for one that Ray does not list."""
        node = self.nodes.get(ray_node_id or "")
        return node.idle_seconds if node else 0.0

    def most_nodes_for_demand(self, shape: NodeShape) -> int:
        """An upper bound, so that no node is cancelled which Ray would ask for again."""
        bundles = sum(
            count
            for group in self.placement_groups
            for bundle, count in group.bundles.items()
            if bundle.copies_on_shape(shape)
        )
        return bundles + _most_nodes(self.requests, shape)

    def pending_on(self, shape: NodeShape) -> list[Request]:
        """The waiting tasks, actors and bundles that fit on a node of that shape."""
        bundles = (bundle for group in self.placement_groups for bundle in group.bundles)
        return [it for it in (*self.requests, *bundles) if it.copies_on_shape(shape)]

    def most_cpus_at_once(self, shape: NodeShape) -> float:
        """The most CPUs of such a node that a waiting task, actor or placement group may need."""

        def cpus(requests: Requests) -> float:
            fitting = ((it, n) for it, n in requests.items() if it.copies_on_shape(shape))
            return sum(dict(it.resources).get("CPU", 0) * count for it, count in fitting)

        alone = ({it: 1} for it in self.requests)
        return max(map(cpus, (*alone, *(it.bundles for it in self.placement_groups))), default=0)

    def most_nodes_for_constraints(self, shape: NodeShape) -> int:
        return _most_nodes(self.constraints, shape)


def _most_nodes(requests: Requests, shape: NodeShape) -> int:
    return sum(
        max(1, math.ceil(count / copies))
        for request, count in requests.items()
        if not request.in_placement_group and (copies := request.copies_on_shape(shape))
    )


def _by_shape(plain: Iterable[Mapping[str, Any]]) -> Requests:
    counts: Counter[Request] = Counter()
    for item in plain:
        counts[Request.read(item)] += item["count"]
    return {request: count for request, count in counts.most_common() if count}
