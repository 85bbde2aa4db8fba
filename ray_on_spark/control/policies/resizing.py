"""Brings the workers, and Ray's autoscaler, in line with the bounds that the user set."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import LISTED, Cause, Ending, Node, Reason, Slot, State

from ..actions import Action, Drain, KeepTimer, PublishBounds, ReadRayNow, ResizesApplied, Stop
from ..load import Load
from ..state import ClusterState, Timer
from .needs import is_pausing, parked_can_serve
from .removals import least_workers


def publish_bounds(cluster: ClusterState) -> Iterator[Action]:
    """Ray stops nodes above its maximum by force, so its maximum comes down only as they drain."""
    bounds = {
        name: (
            it.min_workers,
            max(_ceiling(cluster, name), len(cluster.nodes(*LISTED, group=name))),
        )
        for name, it in cluster.groups.items()
    }
    if bounds != cluster.memory.published:
        yield PublishBounds(bounds)


def _ceiling(cluster: ClusterState, name: str) -> int:
    """The maximum that keeps Ray's autoscaler from adding a worker where a parked one would do.

    To the autoscaler, a cordoned worker looks full.
    """
    group, load = cluster.groups[name], cluster.ray_load
    parked = [it for it in cluster.nodes(State.RUNNING) if _looks_full(cluster, it)]
    if not parked or load is None:
        return group.max_workers
    requests = [
        *load.requests,
        *(it for waiting in load.placement_groups for it in waiting.needs()),
    ]
    if all(
        parked_can_serve(cluster, it, parked)
        for it in requests
        if it.copies_on_shape(group.shape) and not it.in_placement_group
    ):
        return min(group.max_workers, least_workers(group, load))
    return group.max_workers


def _looks_full(cluster: ClusterState, node: Node) -> bool:
    if node.slot is Slot.RETURNING:
        return cluster.now - node.sharing.since < cluster.timings.scale_up_despite_return_after
    if is_pausing(cluster, node):
        return False
    waits_for_its_tasks = node.slot is Slot.LEAVING and node.sharing.reason is Reason.SHARE
    if node.slot is Slot.PARKED or waits_for_its_tasks:
        return True
    recently = cluster.now - cluster.timings.autoscaler_lag_after_return
    return node.sharing.has_returned_since(recently)


def apply_resizes(cluster: ClusterState) -> Iterator[Action]:
    """In order, so that `scale(0, force=True)` counts even if `scale(2)` follows at once."""
    resizes = cluster.registry.resizes
    if not resizes:
        return
    if _needs_newer_load(cluster):
        yield ReadRayNow()
        return
    staying, draining = _first_to_go(cluster, cluster.nodes(*LISTED)), cluster.nodes(State.DRAINING)
    for resize in resizes:
        members = [
            it for it in staying if it.group == resize.group and it.created_at <= resize.asked_at
        ]
        leaving = members[: max(0, len(members) - resize.max_nodes)]
        gone = {node.node_id for node in leaving}
        staying = [node for node in staying if node.node_id not in gone]
        if resize.force:
            leaving += [node for node in draining if node.group == resize.group]
        for node in leaving:
            if node.ray_node_id and not resize.force:
                draining.append(node)
                yield Drain(node, Cause.ASKED_FOR, only_if_idle=False)
            else:
                yield Stop(node, Ending(Cause.ASKED_FOR))
    yield ResizesApplied(len(resizes))


def apply_reserve(cluster: ClusterState) -> Iterator[Action]:
    """Drains the workers that a raised `reserve_for_spark` has no room for, once per change."""
    reserve, spark = cluster.registry.changed_settings.get("reserve_for_spark"), cluster.spark_load
    if not reserve:
        return
    if cluster.has_timer(Timer.RESERVE_APPLIED, reserve):
        yield KeepTimer(Timer.RESERVE_APPLIED, reserve)
    elif spark:
        yield KeepTimer(Timer.RESERVE_APPLIED, reserve)
        placed = [it for it in cluster.nodes(*LISTED) if it.state is not State.HELD]
        limit = cluster.most_slots() - reserve
        surplus = cluster.shared_slots(placed) - limit
        for node in _first_to_go(cluster, placed):
            if surplus > 0 and (slots := cluster.shared_slots_of(node)):
                surplus -= slots
                if node.ray_node_id:
                    yield Drain(node, Cause.ASKED_FOR, only_if_idle=False)
                else:
                    yield Stop(node, Ending(Cause.ASKED_FOR))


def _first_to_go(cluster: ClusterState, nodes: list[Node]) -> list[Node]:
    """Nodes that have not started go first, and then those that have been idle longest."""
    load = cluster.ray_load or Load()
    return sorted(
        nodes, key=lambda it: (LISTED.index(it.state), -load.idle_seconds(it.ray_node_id))
    )


def _needs_newer_load(cluster: ClusterState) -> bool:
    """Whether a choice among running workers would rest on a reading from before the call."""
    resizes, reading = cluster.registry.resizes, cluster.ray.load
    if reading.error or cluster.now - resizes[0].asked_at >= cluster.timings.resize_reading_timeout:
        return False
    return any(
        reading.asked_at < it.asked_at
        and 0 < it.max_nodes < len(cluster.nodes(State.RUNNING, group=it.group))
        for it in resizes
    )
