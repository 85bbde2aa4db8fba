"""Computes how many of Spark's slots Ray may have now, and what its workers do with them."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot, State

from ..state import ClusterState, Timer
from .needs import is_overdue, workers_for_largest_placement_group


@dataclass(frozen=True)
class Shares:
    """The division of slots between the engines, in slots of Spark's default executors.

    `free` slots run no task of either engine. `spare` slots are those that remain after all of the
    user's Spark tasks, running or waiting, have one. Ray's *share* is `ray_share` of all slots, and
    one more for each Spark task that is known to wait for Ray. Its `allowance`, which it may have
    while it has work, is the greater of its share and the spare slots. `spare` and `allowance` are
    infinite while Spark is idle or sharing is off.

    The allowance need not be a whole number of workers. The worker that fits only in part then
    takes turns with Spark: if a third of it fits, Ray has it for a third of the time.

    `guaranteed` is how many slots' worth of cores Ray may use even if Spark frees no slot.
    """

    cluster: ClusterState
    free: float
    spare: float
    allowance: float
    guaranteed: float

    @classmethod
    def of(cls, cluster: ClusterState) -> Shares:
        if (spark := cluster.load_for_sharing) is None:
            return cls(cluster, 0, math.inf, math.inf, 0)
        rays = sum(
            cluster.shared_slots_of(it) * (it.slot is Slot.RETURNING or it.share_of_its_slots)
            for it in cluster.nodes()
            if it.attempts
        )
        free = max(0, spark.total_slots - spark.running_tasks - rays)
        lent, ray_share = cluster.spark_tasks_waiting_for_ray, cluster.settings.ray_share
        if not cluster.is_sharing:
            return cls(cluster, free, math.inf, math.inf, lent)
        usable: float = spark.total_slots
        unused_for = cluster.elapsed(Timer.SPARK_WAITING_BESIDE_FREE_SLOTS)
        if unused_for >= cluster.timings.slot_unusable_after and not spark.barrier_tasks:
            usable -= free  # another Ray cluster has them, or Spark's tasks do not fit them
        spare = round(usable - spark.running_tasks - spark.waiting_tasks, 6)
        # In floating point 0.28 * 25 is just above 7, which would count as part of an eighth slot.
        share = _share_with_exceptions(cluster, round(ray_share * usable, 6)) + lent
        guaranteed = max(spare, share) if spark.busy else share
        # Over Spark Connect, only waiting tasks show that Spark has no more slots.
        if not spark.busy or not (cluster.spark_load or spark.waiting_tasks):
            return cls(cluster, free, math.inf, math.inf, guaranteed)
        # A barrier stage that waits for Spark's own tasks as well has no use for Ray's slots yet.
        if 0 < spark.barrier_tasks <= usable - spark.running_tasks and ray_share < 1 and not lent:
            share = min(share, usable - spark.barrier_tasks)
        return cls(cluster, free, spare, max(spare, share), guaranteed)

    def size(self, node: Node) -> int:
        return self.cluster.shared_slots_of(node)

    def taken(self, *, with_queued: bool = False, but: Collection[str] = ()) -> float:
        """The slots that Ray's workers have, or are expected to get in a moment."""
        return self.cluster.shared_slots(
            it for it in self._takers(with_queued) if it.node_id not in but
        )

    def idle_holders(self, needed: Collection[str]) -> set[str]:
        """The workers whose slots do not count against the share, since Spark can have them."""
        return {
            it.node_id
            for it in self.cluster.nodes(*JOINED)
            if not it.is_parked
            and it.node_id not in needed
            and self.cluster.is_computing(it) is False
        }

    def used_without_slots(self) -> float:
        """The slots' worth of cores on which parked workers compute, beyond what is `taken`."""
        cluster = self.cluster
        parked = (it for it in cluster.nodes() if it.slot is Slot.PARKED or is_overdue(cluster, it))
        return sum(map(cluster.computing_slots, parked))

    def may_take(self, node: Node, taken: float) -> bool:
        """Whether a worker with work may get its slots, on top of the `taken` that Ray has."""
        if not self.size(node):
            return True
        fits, last = (self.allowance - taken) / self.size(node), self._last_to_give_way
        if fits <= 0 or last is None:
            return fits > 0
        since = self.cluster.now - last.sharing.since
        needed_for = self.cluster.elapsed(Timer.WORKER_NEEDED, node.node_id)
        if fits < 1 and since < self._turn(1 - fits, last):
            return node is last and self._cuts_turn_short(needed_for, since)
        return since >= self.cluster.timings.gap_between_stages

    def must_leave(self, node: Node, taken: float) -> bool:
        """Whether a worker with work must give up its slots, which are among the `taken`."""
        if not self.size(node) or taken <= self.allowance:
            return False
        fits, last = (self.allowance - taken) / self.size(node) + 1, self._last_to_arrive
        if fits <= 0 or last is None:
            return fits <= 0
        since = self.cluster.now - last.sharing.got_slots_at
        return (
            since >= self._turn(fits, last)
            or self._cuts_turn_short(self.cluster.elapsed(Timer.SPARK_WAITING), since)
            or self.cluster.has_timer(Timer.WAS_LATE_TO_LEAVE, node.node_id)
        )

    def _cuts_turn_short(self, waited: float, turn_so_far: float) -> bool:
        """Turns are for engines that keep waiting. Work that comes during one ends it early."""
        timings = self.cluster.timings
        return timings.turn_after_new_work <= waited < turn_so_far - timings.load_lag_after_return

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
        for here. Only its beginning counts, since oversubscription then ended the wait.
        """
        timings = self.cluster.timings
        overrun = min(last.sharing.handover_seconds, timings.oversubscribe_after)
        return fraction * timings.time_slice_period + overrun * fraction / (1 - fraction)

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

    A placement group starts whole or not at all. And if busy actors or placement groups use all of
    the share, they may be waiting for tasks, which then get half a worker. The excess never
    accumulates: otherwise actors and placement groups would take all slots, one after another.
    """
    load = cluster.ray_load
    holding = (it for it in cluster.nodes(*JOINED) if not it.is_parked)
    kept = [it for it in holding if it.sharing.kept_by and cluster.is_computing(it)]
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
    spark, timings = cluster.load_for_sharing, cluster.timings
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
