"""Which workers Ray's waiting work needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ray_on_spark_server.nodes import LISTED, Node, Slot, State

from ...autoscaler.request import COMPUTE, Request
from ...sizing.plan import NodeShape
from ..load import Load, PlacementGroup, RayNode
from ..state import ClusterState

# A node or whatever stands for one, what is free on it, and its labels.
_Room = tuple[Any, dict[str, float], Mapping[str, str]]


def needed_workers(cluster: ClusterState) -> set[str]:
    """Those with room for the work. One that has slots comes first, then one that is about to."""
    if (load := cluster.ray_load) is None:
        return set()
    running = cluster.nodes(State.RUNNING)
    queued = (it for it in running if it.sharing.has_queue)
    needed = {it.node_id for it in queued if not _queues_for_a_new_worker(cluster, load, it)}
    if not (load.requests or load.placement_groups):
        return needed
    order = (Slot.HOLDING, Slot.RETURNING, Slot.LEAVING, Slot.PARKED)
    running.sort(key=lambda it: (order.index(it.slot), it.sharing.since))
    overdue = {it.node_id for it in running if is_overdue(cluster, it)}
    # The overdue ones stay needed, so the work gets whichever slot comes free first.
    for left_out in (overdue, set()) if overdue else (overdue,):
        rooms: list[_Room] = [
            (it.node_id, _room(cluster, it, ray_node), ray_node.labels)
            for it in running
            if it.node_id not in left_out
            and not is_pausing(cluster, it)
            and (ray_node := load.nodes.get(it.ray_node_id or ""))
        ]
        for request, count in load.requests.items():
            if request.needs_compute:
                needed.update(_place({request: count}, rooms, one_each=False))
        for gang in load.placement_groups:
            if any(it.needs_compute for it in gang.bundles) and _could_ever_fit(cluster, gang):
                needed.update(_place_gang(gang, rooms))
    return needed


def is_overdue(cluster: ClusterState, node: Node) -> bool:
    """It has asked for slots in vain, and holds none meanwhile that Spark could use."""
    if node.slot is not Slot.RETURNING:
        return False
    is_in_the_way = (
        node.job.claim.tasks > 1 and cluster.spark_load and cluster.spark_load.waiting_tasks
    )
    return (
        not is_in_the_way
        and cluster.now - node.sharing.since >= cluster.timings.return_overdue_after
    )


def is_pausing(cluster: ClusterState, node: Node) -> bool:
    """Its last request for slots came to nothing, and it may not make another yet."""
    return cluster.now < node.sharing.may_ask_at


def widest_gang(cluster: ClusterState) -> list[Node]:
    """The workers for the largest waiting placement group that those there are can hold."""
    groups, nodes = cluster.settings.plan.groups, {it.node_id: it for it in cluster.nodes(*LISTED)}
    widest: list[Node] = []
    for gang in (cluster.ray_load or Load()).placement_groups:
        rooms = [_empty_room(name, groups[it.group].shape) for name, it in nodes.items()]
        if _is_whole(gang, used := _place_gang(gang, rooms)):
            widest = max(widest, [nodes[it] for it in set(used)], key=cluster.shared_slots)
    return widest


def parked_can_serve(cluster: ClusterState, request: Request, parked: Iterable[Node]) -> bool:
    load = cluster.ray_load or Load()
    ray_nodes = (load.nodes.get(it.ray_node_id or "") for it in parked)
    return request.needs_compute and any(
        request.copies_on(it.available | _compute_of(it), it.labels) for it in ray_nodes if it
    )


def _queues_for_a_new_worker(cluster: ClusterState, load: Load, node: Node) -> bool:
    """Work that lacks something other than slots there. A return would only delay the new one."""
    ray_node = load.nodes.get(node.ray_node_id or "")
    if ray_node is None or not cluster.nodes(State.HELD, State.QUEUED):
        return False
    return any(
        it.copies_on(ray_node.total, ray_node.labels)
        and not it.copies_on(ray_node.available, ray_node.labels)
        for it in load.requests
        if not it.needs_compute
    )


def _could_ever_fit(cluster: ClusterState, gang: PlacementGroup) -> bool:
    """If it waits for new workers, the parked ones return so that Ray launches only the rest."""
    most = sum(gang.bundles.values())
    shapes = [cluster.settings.plan.head]
    shapes += (it.shape for it in cluster.groups.values() for _ in range(min(most, it.max_workers)))
    is_tied_to_a_node = not all(any(map(it.copies_on_shape, shapes)) for it in gang.bundles)
    rooms = [_empty_room(None, it) for it in shapes]
    return is_tied_to_a_node or _is_whole(gang, _place_gang(gang, rooms))


def _compute_of(ray_node: RayNode) -> dict[str, float]:
    return {name: ray_node.total.get(name, 0) for name in COMPUTE}


def _empty_room(name: Any, shape: NodeShape) -> _Room:
    return name, dict(shape.ray_resources()), shape.labels


def _room(cluster: ClusterState, node: Node, ray_node: RayNode) -> dict[str, float]:
    is_settling = node.sharing.has_returned_since(
        cluster.now - cluster.timings.load_lag_after_return
    )
    return dict(ray_node.total if is_settling else ray_node.available)


def _is_whole(gang: PlacementGroup, used: list[Any]) -> bool:
    return len(used) == sum(gang.needs().values())


def _place_gang(gang: PlacementGroup, rooms: list[_Room]) -> list[Any]:
    return _place(gang.needs(), rooms, one_each=gang.strategy == "STRICT_SPREAD")


def _place(requests: Mapping[Request, int], rooms: list[_Room], one_each: bool) -> list[Any]:
    """The node for each request that fits, as its room names it. They are taken from the rooms."""
    used: list[Any] = []
    for request, left in requests.items():
        for name, room, labels in rooms:
            if not left:
                break
            if copies := int(min(left, request.copies_on(room, labels), one_each or math.inf)):
                for resource, amount in request.resources:
                    room[resource] = room.get(resource, 0) - amount * copies
                if one_each:
                    room.clear()
                used += [name] * copies
                left -= copies
    return used
