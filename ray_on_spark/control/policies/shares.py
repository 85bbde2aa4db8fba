"""How many slots Ray may have now."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot, State

from ..state import ClusterState, Timer
from .needs import is_overdue, widest_gang


@dataclass(frozen=True)
class Shares:
    """In slots of Spark's default executors."""

    cluster: ClusterState
    free: float
    spare: float  # what Spark has no use for
    allowance: float  # what Ray may have while it has work

    @classmethod
    def of(cls, cluster: ClusterState) -> Shares:
        if (spark := cluster.spark_load) is None:
            return cls(cluster, 0, math.inf, math.inf)
        rays = sum(
            cluster.shared_slots([it]) * (it.slot is Slot.RETURNING or it.share_of_its_slots)
            for it in cluster.nodes()
            if it.attempts
        )
        free = max(0, spark.total_slots - spark.running_tasks - rays)
        if not (spark.busy and cluster.is_sharing):
            return cls(cluster, free, math.inf, math.inf)
        usable: float = spark.total_slots
        if (
            cluster.elapsed(Timer.SPARK_WAITING_BESIDE_FREE_SLOTS)
            >= cluster.timings.slot_unusable_after
        ):
            usable -= free  # another Ray cluster has them, or the tasks do not fit them
        spare = round(usable - spark.running_tasks - spark.waiting_tasks, 6)
        # In floating point 0.28 * 25 is just above 7, which would count as part of an eighth slot.
        share = _share_with_exceptions(cluster, round(cluster.settings.ray_share * usable, 6))
        return cls(cluster, free, spare, max(spare, share))

    def size(self, node: Node) -> int:
        return self.cluster.shared_slots([node])

    def taken(self, *, with_queued: bool = False) -> float:
        """By workers that have slots or are about to, and are not about to end."""
        cluster = self.cluster
        nodes = cluster.nodes(State.STARTING, *JOINED, *[State.QUEUED] * with_queued)
        return cluster.shared_slots(
            it for it in nodes if it.slot is not Slot.PARKED and not is_overdue(cluster, it)
        )

    def may_take(self, node: Node, taken: float) -> bool:
        """Whether a worker that has work may get slots, beside `taken` that Ray has."""
        if not self.size(node):
            return True
        part, last = (self.allowance - taken) / self.size(node), self._last_to_give_way
        if part <= 0 or last is None:
            return part > 0
        turn = _turn(self.cluster, 1 - part, last.sharing.handover_seconds) if part < 1 else 0
        return self.cluster.now - last.sharing.since >= max(
            turn, self.cluster.timings.gap_between_stages
        )

    def must_leave(self, node: Node, taken: float) -> bool:
        """Whether a worker that has work must give up its slots, which are among `taken`."""
        if not self.size(node) or taken <= self.allowance:
            return False
        part, last = (self.allowance - taken) / self.size(node) + 1, self._last_to_come
        if part <= 0 or last is None:
            return part <= 0
        return self.cluster.now - last.sharing.got_slots_at >= _turn(
            self.cluster, part, last.sharing.handover_seconds
        )

    @cached_property
    def _last_to_give_way(self) -> Node | None:
        parked = (it for it in self.cluster.nodes(*JOINED) if it.slot is Slot.PARKED)
        gave_way = (
            it
            for it in parked
            if it.sharing.reason is Reason.SHARE and it.sharing.got_epoch == it.epoch - 1
        )
        return max(gave_way, key=lambda it: it.sharing.since, default=None)

    @cached_property
    def _last_to_come(self) -> Node | None:
        """None while one is still on its way, since Ray's turn has then not begun."""
        cluster = self.cluster
        nodes = [
            it
            for it in cluster.nodes(State.STARTING, *JOINED)
            if it.slot is not Slot.PARKED and not is_overdue(cluster, it)
        ]
        if any(it.state is State.STARTING or it.slot is Slot.RETURNING for it in nodes):
            return None
        return max(nodes, key=lambda it: it.sharing.got_slots_at, default=None)


def spark_is_done(cluster: ClusterState) -> bool:
    if (spark := cluster.spark_load) is None:
        return True
    if (
        not spark.waiting_tasks
        and cluster.elapsed(Timer.SPARK_SATISFIED) >= cluster.timings.spark_satisfied_after
    ):
        return True
    return not spark.busy and cluster.elapsed(Timer.SPARK_IDLE) >= cluster.timings.spark_idle_after


def may_lose_its_executor(cluster: ClusterState, node: Node) -> bool:
    """Dynamic allocation takes one that has had no task for a while, whatever is parked there."""
    limit = cluster.settings.plan.executor_idle_timeout
    without_slots = math.inf if node.slot is Slot.RETURNING else cluster.now - node.sharing.since
    return (
        limit is not None
        and min(cluster.elapsed(Timer.SPARK_HAS_SPARE_SLOT), without_slots) >= limit / 2
    )


def is_computing(cluster: ClusterState, node: Node) -> bool | None:
    """None when that is unknown."""
    ray_node = cluster.ray_load and cluster.ray_load.nodes.get(node.ray_node_id or "")
    return ray_node.is_computing if ray_node else None


def _share_with_exceptions(cluster: ClusterState, share: float) -> float:
    """Neither exception grows with what it lets in, or actors and groups would creep over all."""
    load = cluster.ray_load
    kept = [it for it in cluster.nodes(*JOINED) if it.sharing.kept_by and is_computing(cluster, it)]
    slots_kept = cluster.shared_slots(kept)
    if not (load and share):
        return share
    if slots_kept < share:  # a placement group starts whole or not at all
        return max(share, slots_kept + cluster.shared_slots(widest_gang(cluster)))
    one = max(cluster.shared_slots([it]) for it in kept)
    if slots_kept < share + one and any(it.needs_compute for it in load.requests):
        return slots_kept + one / 2  # what keeps the whole share may be waiting for these tasks
    return share


def _turn(cluster: ClusterState, part: float, handover_seconds: float) -> float:
    """The time that the other engine's tasks ran over is made up for."""
    return part * cluster.timings.time_slice_period + handover_seconds * part / (1 - part)
