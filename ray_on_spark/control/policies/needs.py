"""Computes which workers Ray's waiting work needs, by packing that work onto them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ray_on_spark_server.nodes import LISTED, Node, Slot, State

from ...autoscaler.request import COMPUTE, Request
from ...sizing.plan import NodeShape
from ..load import Load, PlacementGroup, RayNode
from ..state import ClusterState

_READIEST_FIRST = (Slot.HOLDING, Slot.RETURNING, Slot.LEAVING, Slot.PARKED)


class _Bin(NamedTuple):
    """A node in the packing. `free` shrinks as work is placed on it."""

    node_id: str
    free: dict[str, float]
    labels: Mapping[str, str]

    @classmethod
    def empty(cls, shape: NodeShape, node_id: str = "") -> _Bin:
        return cls(node_id, dict(shape.ray_resources()), shape.labels)


def needed_workers(cluster: ClusterState) -> set[str]:
    """The ids of the workers that the waiting work would run on, preferring those with slots."""
    if (load := cluster.ray_load) is None:
        return set()
    running = cluster.nodes(State.RUNNING)
    with_queue = (it for it in running if it.sharing.has_queue)
    needed = {it.node_id for it in with_queue if not _queue_needs_a_new_worker(cluster, load, it)}
    if not (load.requests or load.placement_groups):
        return needed
    running.sort(key=lambda it: (_READIEST_FIRST.index(it.slot), it.sharing.since))
    overdue = {it.node_id for it in running if is_overdue(cluster, it)}
    # The work is packed both without the overdue workers and with them, so that it gets whichever
    # slot comes free first.
    for left_out in (overdue, set()) if overdue else (overdue,):
        bins = [
            _Bin(it.node_id, _free_on(cluster, it, ray_node), ray_node.labels)
            for it in running
            if it.node_id not in left_out
            and not _is_out_of_reach(cluster, it)
            and (ray_node := load.nodes.get(it.ray_node_id or ""))
        ]
        for request, count in load.requests.items():
            if request.needs_compute:
                needed.update(_place({request: count}, bins, one_each=False))
        for group in load.placement_groups:
            if any(it.needs_compute for it in group.bundles) and _could_ever_fit(cluster, group):
                needed.update(_place_group(group, bins))
    return needed


def workers_for_largest_placement_group(cluster: ClusterState) -> list[Node]:
    """Of the waiting placement groups that the present workers could hold if they were empty."""
    groups, nodes = cluster.settings.plan.groups, {it.node_id: it for it in cluster.nodes(*LISTED)}
    largest: list[Node] = []
    for group in (cluster.ray_load or Load()).placement_groups:
        bins = [_Bin.empty(groups[it.group].shape, name) for name, it in nodes.items()]
        if _is_all_placed(group, used := _place_group(group, bins)):
            largest = max(largest, [nodes[it] for it in set(used)], key=cluster.shared_slots)
    return largest


def parked_can_serve(cluster: ClusterState, request: Request, parked: Iterable[Node]) -> bool:
    """Whether one of those workers could run the request if it had its slots back."""
    load = cluster.ray_load or Load()
    for node in parked if request.needs_compute else ():
        if ray_node := load.nodes.get(node.ray_node_id or ""):
            # Tasks will end, whereas actors and placement groups may stay.
            coming_free = {} if node.sharing.kept_by else _compute_of(ray_node)
            if request.copies_on(ray_node.available | coming_free, ray_node.labels):
                return True
    return False


def is_overdue(cluster: ClusterState, node: Node) -> bool:
    """Whether it has asked for its slots a while ago, so that its executor is probably busy.

    A worker that gathers several slots while Spark waits is never overdue: it may already hold
    some of them, so it must still count against Ray's share.
    """
    if node.slot is not Slot.RETURNING:
        return False
    if node.job.claim.tasks > 1 and cluster.spark_load and cluster.spark_load.waiting_tasks:
        return False
    return cluster.now - node.sharing.since >= cluster.timings.return_overdue_after


def is_pausing(cluster: ClusterState, node: Node) -> bool:
    """Whether its last request for slots has failed, and it may not make another yet."""
    return cluster.now < node.sharing.may_ask_at


def _is_out_of_reach(cluster: ClusterState, node: Node) -> bool:
    """Whether it pauses after a real failure. One that only had bad luck can still be opened."""
    sharing = node.sharing
    return is_pausing(cluster, node) and not (
        sharing.opening or sharing.times_short or sharing.misses
    )


def _queue_needs_a_new_worker(cluster: ClusterState, load: Load, node: Node) -> bool:
    """Whether its queued work lacks some other resource than slots, and a new worker is coming.

    By returning, the parked worker would only take the slots that the new one needs.
    """
    ray_node = load.nodes.get(node.ray_node_id or "")
    if ray_node is None or not cluster.nodes(State.HELD, State.QUEUED):
        return False
    return any(
        it.copies_on(ray_node.total, ray_node.labels)
        and not it.copies_on(ray_node.available, ray_node.labels)
        for it in load.requests
        if not it.needs_compute
    )


def _could_ever_fit(cluster: ClusterState, group: PlacementGroup) -> bool:
    """Whether the cluster could hold it at its maximum size.

    Parked workers then return even if it also needs new ones, so that Ray launches only the rest.
    """
    most = sum(group.bundles.values())
    shapes = [cluster.settings.plan.head]
    shapes += (it.shape for it in cluster.groups.values() for _ in range(min(most, it.max_workers)))
    # No shape has the resource that names one particular node, so such a group cannot be judged.
    is_tied_to_a_node = not all(any(map(it.copies_on_shape, shapes)) for it in group.bundles)
    bins = [_Bin.empty(it) for it in shapes]
    return is_tied_to_a_node or _is_all_placed(group, _place_group(group, bins))


def _compute_of(ray_node: RayNode) -> dict[str, float]:
    return {name: ray_node.total.get(name, 0) for name in COMPUTE}


def _free_on(cluster: ClusterState, node: Node, ray_node: RayNode) -> dict[str, float]:
    """Just after a return, Ray still reports as waiting the work that the worker has started."""
    recently = cluster.now - cluster.timings.load_lag_after_return
    return dict(ray_node.total if node.sharing.has_returned_since(recently) else ray_node.available)


def _is_all_placed(group: PlacementGroup, used: list[str]) -> bool:
    return len(used) == sum(group.needs().values())


def _place_group(group: PlacementGroup, bins: list[_Bin]) -> list[str]:
    return _place(group.needs(), bins, one_each=group.strategy == "STRICT_SPREAD")


def _place(requests: Mapping[Request, int], bins: list[_Bin], one_each: bool) -> list[str]:
    """Puts each request in the first bin that it fits, and returns one node id for each."""
    used: list[str] = []
    for request, left in requests.items():
        for node_id, free, labels in bins:
            if not left:
                break
            if copies := int(min(left, request.copies_on(free, labels), one_each or math.inf)):
                for resource, amount in request.resources:
                    free[resource] = free.get(resource, 0) - amount * copies
                if one_each:
                    free.clear()
                used += [node_id] * copies
                left -= copies
    return used
