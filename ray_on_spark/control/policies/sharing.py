"""Moves slots between Spark and Ray: decides which workers park, and which return.

While Spark has tasks waiting, an idle worker leaves, and a busy one leaves if Ray has more than
its share. A parked worker returns when Ray has work for it within that share. It returns without
work once Spark is done. `Slot` defines leaving, parked and returning, and `Shares` the share.
"""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot, State

from ..actions import (
    Action,
    KeepTimer,
    Leave,
    PutFirst,
    Reclaim,
    RecordEvent,
    Stay,
    WatchRay,
    Withdraw,
)
from ..state import ClusterState, Timer
from .claims import claim_for, gathering_claim, is_stranded
from .needs import is_overdue, is_pausing, needed_workers
from .removals import spare_workers
from .shares import Shares, is_computing, may_lose_its_executor, spark_is_done

_LONG_TASK = "a long task"
# Spark runs the lowest rank first, and ranks the user's jobs by their ids, from 0.
_RANK_OF_A_RETURN, _RANK_OF_A_NEW_WORKER = -2, -1


def share_slots(cluster: ClusterState) -> Iterator[Action]:
    shares, spark, timings = Shares.of(cluster), cluster.spark_load, cluster.timings
    yield from _time_what_spark_does(cluster, shares)
    spark_waits = bool(spark and spark.waiting_tasks and cluster.is_sharing)
    if not spark_waits and all(it.slot is Slot.HOLDING for it in cluster.nodes()):
        return
    needed = needed_workers(cluster)
    if not needed and not (spark and spark.busy) and spark_is_done(cluster):
        yield WatchRay(timings.ray_read_interval_parked)
    else:
        yield WatchRay(timings.ray_read_interval_sharing)
    yield from _withdraw_new_workers(cluster, shares, spark_waits)
    if spark_waits:
        yield from _withdraw_returns(cluster, shares, needed)
    yield from _choose_who_leaves(cluster, shares, needed, spark_waits)
    yield from _choose_who_returns(cluster, shares, needed)
    if ranks := _ranks(cluster, spark_waits):
        yield PutFirst(ranks)


def _time_what_spark_does(cluster: ClusterState, shares: Shares) -> Iterator[Action]:
    if spark := cluster.spark_load:
        conditions = {
            Timer.SPARK_IDLE: not spark.busy,
            Timer.SPARK_WAITING: spark.waiting_tasks,
            Timer.SPARK_SATISFIED: not spark.waiting_tasks,
            Timer.SPARK_HAS_SPARE_SLOT: shares.free or not spark.busy,
            Timer.SPARK_WAITING_BESIDE_FREE_SLOTS: spark.waiting_tasks and shares.free,
        }
        yield from (KeepTimer(it) for it, holds in conditions.items() if holds)


def _ranks(cluster: ClusterState, spark_waits: bool) -> dict[str, int]:
    """The workers' jobs that are to go ahead of the user's in Spark's queue."""
    returning = (it for it in cluster.nodes() if it.slot is Slot.RETURNING)
    ranks = {it.spark_job_group_id: _RANK_OF_A_RETURN for it in returning}
    if spark_waits:
        new = (it for it in cluster.nodes(State.QUEUED, State.STARTING) if not it.may_boot)
        ranks |= {it.spark_job_group_id: _RANK_OF_A_NEW_WORKER for it in new}
    return ranks


# --- Giving slots to Spark


def _choose_who_leaves(
    cluster: ClusterState, shares: Shares, needed: set[str], spark_waits: bool
) -> Iterator[Action]:
    """Idle workers go first. `taken` is what Ray will have once those chosen so far have left."""
    candidates = [
        it
        for it in cluster.nodes(*JOINED)
        if it.slot in (Slot.HOLDING, Slot.LEAVING) and cluster.can_park(it)
    ]
    if not spark_waits or cluster.ray_load is None:
        yield from (Stay(it) for it in candidates if it.slot is Slot.LEAVING)
        return
    idle = {it.node_id for it in candidates if is_computing(cluster, it) is False} - needed
    yield from (KeepTimer(Timer.WORKER_NOT_COMPUTING, name) for name in idle)
    taken, timings = shares.taken(), cluster.timings
    candidates.sort(key=lambda it: (it.node_id not in idle, it.slot is Slot.HOLDING))
    for node in candidates:
        sharing, size = node.sharing, shares.size(node)
        is_idle, is_leaving = node.node_id in idle, node.slot is Slot.LEAVING
        since_kept = cluster.now - sharing.kept_at
        has_just_refused = sharing.kept_by and since_kept < timings.busy_after_refusal
        waited = cluster.now - sharing.since if is_leaving else 0
        is_expected_to_park = waited < timings.leave_overdue_after

        if is_leaving and sharing.reason is Reason.IDLE and is_expected_to_park:
            # The head's answer is a moment away.
            taken -= size if is_idle else 0
        elif is_idle and not has_just_refused:
            # An idle worker leaves only if Spark has a use for its slots.
            if taken > shares.spare:
                taken -= size
                may_ask_again = since_kept >= timings.park_after_idle
                if not is_leaving and may_ask_again and _has_idled_long_enough(cluster, node):
                    yield Leave(node, Reason.IDLE)
            elif is_leaving:
                yield Stay(node)
        elif not shares.must_leave(node, taken):
            # A busy worker within Ray's share stays.
            if is_leaving:
                yield Stay(node)
            elif _should_learn_what_keeps_it(cluster, node):
                yield Leave(node, Reason.IDLE)  # it refuses, and says what keeps its slots
        elif is_leaving and sharing.reason is Reason.SHARE:
            # A busy worker beyond the share is waiting for its tasks to end.
            if not sharing.kept_by and _has_waited_too_long_for_tasks(cluster, node, waited):
                yield Stay(node, kept_by=_LONG_TASK)
            elif is_expected_to_park and not sharing.kept_by:
                taken -= size
        elif not sharing.kept_by or since_kept >= _pause_after_refusal(cluster, node):
            # A busy worker beyond the share is asked. One that has refused is not counted on.
            taken -= 0 if sharing.kept_by else size
            yield Leave(node, Reason.SHARE)


def _has_idled_long_enough(cluster: ClusterState, node: Node) -> bool:
    assert cluster.ray_load
    timings, sharing = cluster.timings, node.sharing
    if cluster.now - sharing.got_slots_at < timings.load_lag_after_return:
        return False
    seconds = max(
        cluster.ray_load.idle_seconds(node.ray_node_id),
        cluster.elapsed(Timer.WORKER_NOT_COMPUTING, node.node_id),
    )
    if sharing.parked_too_soon:
        return seconds >= timings.park_after_idle_cautious
    return seconds >= timings.park_after_idle


def _should_learn_what_keeps_it(cluster: ClusterState, node: Node) -> bool:
    """While Spark waits, a busy worker is asked now and then, so that the user can be told."""
    since_asked = cluster.now - max(node.sharing.kept_at, node.sharing.got_slots_at)
    seconds = min(cluster.elapsed(Timer.SPARK_WAITING), since_asked)
    return seconds >= cluster.timings.park_retry_interval and bool(is_computing(cluster, node))


def _has_waited_too_long_for_tasks(cluster: ClusterState, node: Node, waited: float) -> bool:
    """A worker with one CPU and no GPU wastes nothing by waiting, so it never gives up."""
    shape = cluster.settings.plan.groups[node.group].shape
    limit = _doubled(cluster.timings.running_tasks_timeout, node.sharing.times_kept)
    return waited >= limit and (shape.cpus > 1 or bool(shape.gpus))


def _pause_after_refusal(cluster: ClusterState, node: Node) -> float:
    if node.sharing.kept_by == _LONG_TASK:
        return cluster.timings.running_tasks_timeout
    return cluster.timings.park_retry_interval


# --- Asking for slots, and withdrawing a request


def _choose_who_returns(
    cluster: ClusterState, shares: Shares, needed: set[str]
) -> Iterator[Action]:
    parked = [it for it in cluster.nodes(State.STARTING, *JOINED) if it.slot is Slot.PARKED]
    if not parked:
        return
    taken, spare = shares.taken(), {it.node_id for it in spare_workers(cluster)}
    # Dynamic allocation adds executors only while Spark is full, so a new worker needs the parked
    # ones to take their slots again.
    is_growing = cluster.settings.plan.max_slots is not None and bool(cluster.nodes(State.HELD))
    is_done = spark_is_done(cluster)
    for node in sorted(parked, key=lambda it: (it.node_id not in needed, it.sharing.since)):
        if node.has_job or is_pausing(cluster, node) or _is_about_to_end(cluster, node):
            continue
        is_worth_keeping = node.node_id not in spare
        if node.node_id in needed:
            returns = shares.may_take(node, taken)
        else:
            spark_can_spare_it = taken + shares.size(node) <= shares.spare
            returns = spark_can_spare_it and (is_growing or (is_done and is_worth_keeping))
        if returns or (is_worth_keeping and _returns_regardless(cluster, node)):
            taken += shares.size(node)
            yield Reclaim(node, claim_for(cluster, node, node.executor))


def _withdraw_new_workers(
    cluster: ClusterState, shares: Shares, spark_waits: bool
) -> Iterator[Action]:
    """Requests that Spark has not met yet are the cheapest thing for Ray to give up."""
    taken = shares.taken(with_queued=True)
    must_choose = cluster.can_choose_executors and any(it.is_parked for it in cluster.nodes())
    for node in reversed(cluster.nodes(State.QUEUED, State.STARTING)):
        size, is_queued = shares.size(node), node.state is State.QUEUED
        if not size or node.may_boot:
            continue
        could_take_a_parked_slot = must_choose and not node.job.claim.executor
        # Until its task has checked in, slots that look free may already be its own.
        is_beyond_share = spark_waits and taken - size >= shares.allowance and shares.free < size
        if is_queued and (could_take_a_parked_slot or is_beyond_share):
            taken -= size
            yield Withdraw(node)
        elif spark_waits and len(node.attempts) < node.job.claim.tasks:
            yield from _withdraw_if_hopeless(cluster, node, node.state_since)


def _withdraw_returns(cluster: ClusterState, shares: Shares, needed: set[str]) -> Iterator[Action]:
    """While Spark has tasks waiting, a return must be needed and within Ray's share."""
    nodes, taken = cluster.nodes(*JOINED), shares.taken()
    held = cluster.shared_slots(it for it in nodes if not it.is_parked)
    for node in (it for it in nodes if it.slot is Slot.RETURNING):
        size, is_in_taken = shares.size(node), not is_overdue(cluster, node)
        others = taken - size if is_in_taken else held
        is_unneeded = node.node_id not in needed and others + size > shares.spare
        is_unwanted = is_unneeded or others >= shares.allowance
        if size and is_unwanted and not _returns_regardless(cluster, node):
            taken -= size if is_in_taken else 0
            yield Withdraw(node)
        else:
            yield from _withdraw_if_hopeless(cluster, node, node.sharing.since)


def _withdraw_if_hopeless(cluster: ClusterState, node: Node, asked_at: float) -> Iterator[Action]:
    """Ends a wide worker's request that a busy Spark will not meet."""
    gathering, tasks = gathering_claim(cluster, node), node.job.claim.tasks
    limit = _doubled(cluster.timings.gather_slots_timeout, node.sharing.times_short)
    if gathering and tasks < gathering.tasks:
        yield Withdraw(node)  # its next request gathers the slots one by one
    elif tasks > 1 and cluster.now - asked_at >= limit:
        yield Withdraw(node, pause=limit / 2)
        if not node.sharing.times_short:
            yield RecordEvent(
                "slots_kept",
                f"Ray worker {node.node_id} needs {tasks} slots at once, and a long "
                "Spark task keeps one of them. It will ask again. Narrower workers (cpus=1) "
                "would use the others meanwhile.",
            )


def _is_about_to_end(cluster: ClusterState, node: Node) -> bool:
    is_empty = cluster.ray_load and cluster.ray_load.idle_seconds(node.ray_node_id)
    return node.state is State.DRAINING and bool(is_empty or is_stranded(node))


def _returns_regardless(cluster: ClusterState, node: Node) -> bool:
    """Whatever Spark wants: its task was killed, or its executor would be released."""
    return node.sharing.reason is Reason.LOST or may_lose_its_executor(cluster, node)


def _doubled(seconds: float, times: int) -> float:
    return float(seconds * 2 ** min(times, 20))
