"""Computes how many of Spark's slots Ray may have now."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot, State

from ..state import ClusterState, Timer
from .needs import is_overdue, workers_for_largest_placement_group


@dataclass(frozen=True)
class Shares:
    """The division of slots between the engines, in slots of Spark's default executors.

    `free` slots run no task of either engine. `spare` slots are those that remain after all of the
    user's Spark tasks, running or waiting, have one. Ray's *share* is `ray_share` of all slots.
    Its `allowance`, which it may have while it has work, is the greater of its share and the
    spare slots. `spare` and `allowance` are infinite while Spark is idle or sharing is off.

    The allowance need not be a whole number of workers. The worker that fits only in part then
    takes turns with Spark: if a third of it fits, Ray has it for a third of the time.
    """

    cluster: ClusterState
    free: float
    spare: float
    allowance: float

    @classmethod
    def of(cls, cluster: ClusterState) -> Shares:
        if (spark := cluster.spark_load) is None:
            return cls(cluster, 0, math.inf, math.inf)
        rays = sum(
            cluster.shared_slots_of(it) * (it.slot is Slot.RETURNING or it.share_of_its_slots)
            for it in cluster.nodes()
            if it.attempts
        )
        free = max(0, spark.total_slots - spark.running_tasks - rays)
        if not (spark.busy and cluster.is_sharing):
            return cls(cluster, free, math.inf, math.inf)
        usable: float = spark.total_slots
        unused_for = cluster.elapsed(Timer.SPARK_WAITING_BESIDE_FREE_SLOTS)
        if unused_for >= cluster.timings.slot_unusable_after:
            usable -= free  # another Ray cluster has them, or Spark's tasks do not fit them
        spare = round(usable - spark.running_tasks - spark.waiting_tasks, 6)
        # In floating point 0.28 * 25 is just above 7, which would count as part of an eighth slot.
        share = _share_with_exceptions(cluster, round(cluster.settings.ray_share * usable, 6))
        return cls(cluster, free, spare, max(spare, share))

    def size(self, node: Node) -> int:
        return self.cluster.shared_slots_of(node)

    def taken(self, *, with_queued: bool = False) -> float:
        """The slots that Ray's workers have, or are expected to get in a moment."""
        return self.cluster.shared_slots(self._takers(with_queued))

    def may_take(self, node: Node, taken: float) -> bool:
        """Whether a worker with work may get its slots, on top of the `taken` that Ray has."""
        if not self.size(node):
            return True
        fits, last = (self.allowance - taken) / self.size(node), self._last_to_give_way
        if fits <= 0 or last is None:
            return fits > 0
        sparks_turn = self._turn(1 - fits, last) if fits < 1 else 0
        wait = max(sparks_turn, self.cluster.timings.gap_between_stages)
        return self.cluster.now - last.sharing.since >= wait

    def must_leave(self, node: Node, taken: float) -> bool:
        """Whether a worker with work must give up its slots, which are among the `taken`."""
        if not self.size(node) or taken <= self.allowance:
            return False
        fits, last = (self.allowance - taken) / self.size(node) + 1, self._last_to_arrive
        if fits <= 0 or last is None:
            return fits <= 0
        return self.cluster.now - last.sharing.got_slots_at >= self._turn(fits, last)

    def _takers(self, with_queued: bool) -> list[Node]:
        states = (State.STARTING, *JOINED, *([State.QUEUED] if with_queued else []))
        return [
            it
            for it in self.cluster.nodes(*states)
            if it.slot is not Slot.PARKED and not is_overdue(self.cluster, it)
        ]

    def _turn(self, fraction: float, last: Node) -> float:
        """The seconds of a turn for the engine that is due that fraction of the time.

        The other engine overran its own turn by the length of the last handover, which is made up
        for here.
        """
        make_up = last.sharing.handover_seconds * fraction / (1 - fraction)
        return fraction * self.cluster.timings.time_slice_period + make_up

    @cached_property
    def _last_to_give_way(self) -> Node | None:
        """Spark's turn began when this worker parked."""
        gave_way = (
            it
            for it in self.cluster.nodes(*JOINED)
            if it.slot is Slot.PARKED
            and it.sharing.reason is Reason.SHARE
            and it.sharing.got_epoch == it.epoch - 1  # it has withdrawn no request since
        )
        return max(gave_way, key=lambda it: it.sharing.since, default=None)

    @cached_property
    def _last_to_arrive(self) -> Node | None:
        """Ray's turn began when this worker got its slots. None while one is still on its way."""
        nodes = self._takers(with_queued=False)
        if any(it.state is State.STARTING or it.slot is Slot.RETURNING for it in nodes):
            return None
        return max(nodes, key=lambda it: it.sharing.got_slots_at, default=None)


def _share_with_exceptions(cluster: ClusterState, share: float) -> float:
    """Ray may exceed its share by one placement group or by half a worker.

    A placement group starts whole or not at all. And if actors or placement groups keep all of the
    share, they may be waiting for tasks, which then get half a worker. The excess never
    accumulates: otherwise actors and placement groups would take all slots, one after another.
    """
    load = cluster.ray_load
    kept = [it for it in cluster.nodes(*JOINED) if it.sharing.kept_by and is_computing(cluster, it)]
    slots_kept = cluster.shared_slots(kept)
    if not (load and share):
        return share
    if slots_kept < share:
        for_group = cluster.shared_slots(workers_for_largest_placement_group(cluster))
        return max(share, slots_kept + for_group)
    one_worker = max(cluster.shared_slots_of(it) for it in kept)
    if slots_kept < share + one_worker and any(it.needs_compute for it in load.requests):
        return slots_kept + one_worker / 2
    return share


def spark_is_done(cluster: ClusterState) -> bool:
    """Whether Spark has wanted no more slots for so long that Ray may have its own back."""
    spark, timings = cluster.spark_load, cluster.timings
    if spark is None:
        return True
    is_satisfied = cluster.elapsed(Timer.SPARK_SATISFIED) >= timings.spark_satisfied_after
    is_idle = cluster.elapsed(Timer.SPARK_IDLE) >= timings.spark_idle_after
    return (is_satisfied and not spark.waiting_tasks) or (is_idle and not spark.busy)


def may_lose_its_executor(cluster: ClusterState, node: Node) -> bool:
    """Dynamic allocation releases an idle executor, even if a worker is parked there."""
    limit = cluster.settings.plan.executor_idle_timeout
    if limit is None:
        return False
    without_slots = math.inf if node.slot is Slot.RETURNING else cluster.now - node.sharing.since
    return min(cluster.elapsed(Timer.SPARK_HAS_SPARE_SLOT), without_slots) >= limit / 2


def is_computing(cluster: ClusterState, node: Node) -> bool | None:
    """Whether any of its CPUs or GPUs are in use. None when that is unknown."""
    ray_node = cluster.ray_load and cluster.ray_load.nodes.get(node.ray_node_id or "")
    return ray_node.is_computing if ray_node else None
