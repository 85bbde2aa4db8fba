"""Who has Spark's slots: which workers park, and which return.

An idle worker that cannot park gives Spark its slots by ending.

The half of sharing in which workers ask for slots, and take a request back.

The half of sharing in which workers give their slots up.
"""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Cause, Node, Reason, Slot, State

from ..actions import (
    Action,
    Drain,
    KeepTimer,
    Leave,
    PutFirst,
    Reclaim,
    RecordEvent,
    Stay,
    WatchRay,
    Withdraw,
)
from ..load import Load
from ..state import ClusterState, Timer
from .claims import claim_for, gathering_claim, is_stranded
from .deadlines import awaits_drain_answer
from .needs import is_overdue, is_pausing, needed_workers
from .removals import spare_workers
from .shares import (
    Shares,
    is_computing,
    may_lose_its_executor,
    spark_is_done,
)

LONG_TASK = "a long task"


def who_leaves(
    cluster: ClusterState, shares: Shares, needed: set[str], is_waiting: bool
) -> Iterator[Action]:
    candidates = [
        it
        for it in cluster.nodes(*JOINED)
        if it.slot in (Slot.HOLDING, Slot.LEAVING) and cluster.can_park(it)
    ]
    if not is_waiting or cluster.ray_load is None:
        yield from (Stay(it) for it in candidates if it.slot is Slot.LEAVING)
        return
    idle = {it.node_id for it in candidates if is_computing(cluster, it) is False} - needed
    yield from (KeepTimer(Timer.WORKER_NOT_COMPUTING, name) for name in idle)
    taken = shares.taken()
    candidates.sort(key=lambda it: (it.node_id not in idle, it.slot is Slot.HOLDING))
    for node in candidates:
        since_kept = cluster.now - node.sharing.kept_at
        is_leaving = node.slot is Slot.LEAVING
        waited = cluster.now - node.sharing.since if is_leaving else 0
        if (
            is_leaving
            and node.sharing.reason is Reason.IDLE
            and waited < cluster.timings.leave_overdue_after
        ):
            taken -= shares.size(node) * (node.node_id in idle)  # its answer is a moment away
        elif node.node_id in idle and not (
            node.sharing.kept_by and since_kept < cluster.timings.busy_after_refusal
        ):
            if taken <= shares.spare:
                if is_leaving:
                    yield Stay(node)
                continue
            taken -= shares.size(node)
            if (
                not is_leaving
                and _has_idled(cluster, node)
                and since_kept >= cluster.timings.park_after_idle
            ):
                yield Leave(node, Reason.IDLE)
        elif not shares.must_leave(node, taken):
            if is_leaving:
                yield Stay(node)
            elif _is_due_a_look(cluster, node):
                yield Leave(node, Reason.IDLE)  # which it refuses, saying why
        elif is_leaving and node.sharing.reason is Reason.SHARE:
            if (
                waited >= _patience(cluster, node)
                and not node.sharing.kept_by
                and _idles_cpus(cluster, node)
            ):
                yield Stay(node, kept_by=LONG_TASK)
            elif waited < cluster.timings.leave_overdue_after and not node.sharing.kept_by:
                taken -= shares.size(node)
        elif not node.sharing.kept_by or since_kept >= _pause(cluster, node):
            taken -= shares.size(node) * (not node.sharing.kept_by)
            yield Leave(node, Reason.SHARE)


def _has_idled(cluster: ClusterState, node: Node) -> bool:
    assert cluster.ray_load
    seconds = max(
        cluster.ray_load.idle_seconds(node.ray_node_id),
        cluster.elapsed(Timer.WORKER_NOT_COMPUTING, node.node_id),
    )
    is_settled = cluster.now - node.sharing.got_slots_at >= cluster.timings.load_lag_after_return
    return is_settled and seconds >= (
        cluster.timings.park_after_idle_cautious
        if node.sharing.parked_too_soon
        else cluster.timings.park_after_idle
    )


def _is_due_a_look(cluster: ClusterState, node: Node) -> bool:
    """At what keeps its slots, so that the user can be told."""
    unseen = cluster.now - max(node.sharing.kept_at, node.sharing.got_slots_at)
    is_due = (
        min(cluster.elapsed(Timer.SPARK_WAITING), unseen) >= cluster.timings.park_retry_interval
    )
    return is_due and bool(is_computing(cluster, node))


def _patience(cluster: ClusterState, node: Node) -> float:
    return float(cluster.timings.running_tasks_timeout * 2 ** min(node.sharing.times_kept, 20))


def _pause(cluster: ClusterState, node: Node) -> float:
    return (
        cluster.timings.running_tasks_timeout
        if node.sharing.kept_by == LONG_TASK
        else cluster.timings.park_retry_interval
    )


def _idles_cpus(cluster: ClusterState, node: Node) -> bool:
    shape = cluster.settings.plan.groups[node.group].shape
    return shape.cpus > 1 or bool(shape.gpus)


def who_returns(cluster: ClusterState, shares: Shares, needed: set[str]) -> Iterator[Action]:
    parked = [it for it in cluster.nodes(State.STARTING, *JOINED) if it.slot is Slot.PARKED]
    if not parked:
        return
    taken, spare = shares.taken(), {it.node_id for it in spare_workers(cluster)}
    # Spark adds executors only while it is full, so a new worker needs the parked ones back.
    is_growing = cluster.settings.plan.max_slots is not None and bool(cluster.nodes(State.HELD))
    is_done = spark_is_done(cluster)
    for node in sorted(parked, key=lambda it: (it.node_id not in needed, it.sharing.since)):
        if node.has_job or is_pausing(cluster, node) or _is_on_its_way_out(cluster, node):
            continue
        is_worth_keeping = node.node_id not in spare
        if node.node_id in needed:
            returns = shares.may_take(node, taken)
        else:
            has_room = taken + shares.size(node) <= shares.spare
            returns = has_room and (is_growing or (is_done and is_worth_keeping))
        if returns or (is_worth_keeping and _is_owed(cluster, node)):
            taken += shares.size(node)
            yield Reclaim(node, claim_for(cluster, node, node.executor))


def withdraw_new_workers(
    cluster: ClusterState, shares: Shares, is_waiting: bool
) -> Iterator[Action]:
    """Requests that Spark has not met yet are the cheapest thing to give up."""
    taken = shares.taken(with_queued=True)
    must_choose = cluster.can_choose_executors and any(it.is_parked for it in cluster.nodes())
    for node in reversed(cluster.nodes(State.QUEUED, State.STARTING)):
        size, is_queued = shares.size(node), node.state is State.QUEUED
        if not size or node.may_boot:
            continue
        would_take_a_parked_slot = must_choose and not node.job.claim.executor
        # Slots that look free may be its own, until its task has checked in.
        is_beyond_share = is_waiting and taken - size >= shares.allowance and shares.free < size
        if is_queued and (would_take_a_parked_slot or is_beyond_share):
            taken -= size
            yield Withdraw(node)
        elif is_waiting and len(node.attempts) < node.job.claim.tasks:
            yield from _end_a_hopeless_request(cluster, node, node.state_since)


def withdraw_returns(cluster: ClusterState, shares: Shares, needed: set[str]) -> Iterator[Action]:
    """While Spark has tasks waiting."""
    nodes, taken = cluster.nodes(*JOINED), shares.taken()
    held = cluster.shared_slots(it for it in nodes if not it.is_parked)
    for node in (it for it in nodes if it.slot is Slot.RETURNING):
        size, is_counted = shares.size(node), not is_overdue(cluster, node)
        others = taken - size if is_counted else held
        is_unneeded = node.node_id not in needed and others + size > shares.spare
        if size and (is_unneeded or others >= shares.allowance) and not _is_owed(cluster, node):
            taken -= size * is_counted
            yield Withdraw(node)
        else:
            yield from _end_a_hopeless_request(cluster, node, node.sharing.since)


def _end_a_hopeless_request(cluster: ClusterState, node: Node, asked_at: float) -> Iterator[Action]:
    narrow = gathering_claim(cluster, node)
    patience = cluster.timings.gather_slots_timeout * 2 ** min(node.sharing.times_short, 20)
    if narrow and node.job.claim.tasks < narrow.tasks:
        yield Withdraw(node)
    elif node.job.claim.tasks > 1 and cluster.now - asked_at >= patience:
        yield Withdraw(node, pause=patience / 2)
        if not node.sharing.times_short:
            yield RecordEvent(
                "slots_kept",
                f"Ray worker {node.node_id} needs {node.job.claim.tasks} slots at once, and a long "
                "Spark task keeps one of them. It will ask again. Narrower workers (cpus=1) "
                "would use the others meanwhile.",
            )


def _is_on_its_way_out(cluster: ClusterState, node: Node) -> bool:
    is_empty = cluster.ray_load and cluster.ray_load.idle_seconds(node.ray_node_id)
    return node.state is State.DRAINING and bool(is_empty or is_stranded(node))


def _is_owed(cluster: ClusterState, node: Node) -> bool:
    """Its slots, whatever Spark wants: it lost them, or its executor would be taken away."""
    return node.sharing.reason is Reason.LOST or may_lose_its_executor(cluster, node)


def lend_slots(cluster: ClusterState) -> Iterator[Action]:
    ending = lenders(cluster)
    if cluster.elapsed(Timer.SPARK_WAITING) >= cluster.timings.lend_after_spark_waited:
        yield from (Drain(node, Cause.LENT, only_if_idle=True) for node in ending)
    for group in cluster.groups:
        is_lending = any(is_being_lent(cluster, it) for it in cluster.nodes(group=group))
        if is_lending or (cluster.has_lent(group) and not spark_is_done(cluster)):
            yield KeepTimer(Timer.LENDING, group)


def lenders(cluster: ClusterState) -> list[Node]:
    """The workers that should end now, idlest first."""
    spark = cluster.spark_load
    if not (spark and spark.waiting_tasks and cluster.is_sharing):
        return []
    load, groups = cluster.ray_load or Load(), cluster.settings.plan.groups
    leaving = [it for it in cluster.nodes() if is_being_lent(cluster, it)]
    wanted = spark.waiting_tasks - sum(groups[node.group].slots for node in leaving)
    staying = [
        it
        for it in cluster.nodes(State.RUNNING)
        if not (cluster.can_park(it) or it.is_parked or awaits_drain_answer(cluster, it))
    ]
    chosen = []
    for node in sorted(staying, key=lambda it: -load.idle_seconds(it.ray_node_id)):
        if wanted <= 0 or load.idle_seconds(node.ray_node_id) < cluster.timings.lend_after_idle:
            break
        chosen.append(node)
        wanted -= groups[node.group].slots
    return chosen


def is_being_lent(cluster: ClusterState, node: Node) -> bool:
    if node.is_parked:
        return False
    if node.drain_request and awaits_drain_answer(cluster, node):
        return node.drain_request.cause is Cause.LENT
    return bool(node.attempts and node.ending and node.ending.cause is Cause.LENT)


def share_slots(cluster: ClusterState) -> Iterator[Action]:
    """An idle worker leaves whenever Spark waits; a busy one, while Ray has more than its share.

    A parked one returns for work within that share, and without work once Spark is done.
    """
    shares, spark = Shares.of(cluster), cluster.spark_load
    yield from _note_spark(cluster, shares)
    is_waiting = bool(spark and spark.waiting_tasks and cluster.is_sharing)
    if not is_waiting and all(it.slot is Slot.HOLDING for it in cluster.nodes()):
        return
    needed = needed_workers(cluster)
    is_at_rest = not needed and not (spark and spark.busy) and spark_is_done(cluster)
    yield WatchRay(
        cluster.timings.ray_read_interval_parked
        if is_at_rest
        else cluster.timings.ray_read_interval_sharing
    )
    yield from withdraw_new_workers(cluster, shares, is_waiting)
    if is_waiting:
        yield from withdraw_returns(cluster, shares, needed)
    yield from who_leaves(cluster, shares, needed, is_waiting)
    yield from who_returns(cluster, shares, needed)
    if ranks := _ranks(cluster, is_waiting):
        yield PutFirst(ranks)


def _note_spark(cluster: ClusterState, shares: Shares) -> Iterator[Action]:
    if spark := cluster.spark_load:
        conditions = {
            Timer.SPARK_IDLE: not spark.busy,
            Timer.SPARK_WAITING: spark.waiting_tasks,
            Timer.SPARK_SATISFIED: not spark.waiting_tasks,
            Timer.SPARK_HAS_SPARE_SLOT: shares.free or not spark.busy,
            Timer.SPARK_WAITING_BESIDE_FREE_SLOTS: spark.waiting_tasks and shares.free,
        }
        yield from (KeepTimer(it) for it, holds in conditions.items() if holds)


def _ranks(cluster: ClusterState, is_waiting: bool) -> dict[str, int]:
    ranks = {it.spark_job_group_id: -2 for it in cluster.nodes() if it.slot is Slot.RETURNING}
    if is_waiting:
        coming = (it for it in cluster.nodes(State.QUEUED, State.STARTING) if not it.may_boot)
        ranks |= {it.spark_job_group_id: -1 for it in coming}
    return ranks
