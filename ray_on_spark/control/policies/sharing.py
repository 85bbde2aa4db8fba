"""Who has Spark's slots: which workers park, and which return."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot, State

from ..actions import Action, Leave, PutFirst, Reclaim, Standing, Stay, WatchRay, Withdraw
from ..picture import Picture
from .claims import claim_for, gathering_claim
from .idleness import spare_workers
from .shares import (
    BESIDE_FREE_SLOTS,
    QUIET,
    ROOM,
    SECONDS_TO_SETTLE,
    WAITING,
    Shares,
    may_lose_its_executor,
    needed_workers,
)

# Longer than the gap between two stages or jobs of one query.
SECONDS_OF_QUIET = 5.0
# For a Spark job that runs on, such as a stream, without wanting more slots than it has.
SECONDS_OF_CONTENTMENT = 30.0
# A worker is also idle between two tasks. More, after it was parked just before it was needed.
_IDLE_SECONDS, _IDLE_SECONDS_AFTER_RASHNESS = 0.15, 1.0
# After this, a worker that waits for its tasks is not counted on, and another is asked too.
_SECONDS_TO_COUNT_ON = 3.0
# It leaves CPUs unused meanwhile, and its tasks may be waiting for those. Doubled each time.
SECONDS_TO_WAIT_FOR_TASKS = 30.0
_SECONDS_BETWEEN_TRIES = 5.0
_SECONDS_AFTER_A_FAILED_CLAIM = 1.0
LONG_TASK = "a long task"
CONTENT = "Spark is content"


def share_slots(picture: Picture) -> Iterator[Action]:
    """An idle worker leaves whenever Spark waits; a busy one, while Ray has more than its share.

    A parked one returns for work within that share, and without work once Spark is done.
    """
    shares, spark = Shares.of(picture), picture.spark_load
    yield from _note_spark(picture, shares)
    workers = [it for it in picture.nodes(State.STARTING, *JOINED) if it.slot_socket]
    is_waiting = bool(spark and spark.waiting_tasks and picture.is_sharing)
    is_away = any(it.slot is not Slot.HOLDING for it in workers)
    if not (is_waiting or is_away):
        return
    yield WatchRay()
    needed = needed_workers(picture)
    yield from _withdraw_requests(picture, shares, needed, is_waiting)
    yield from _leave(picture, shares, needed, is_waiting)
    yield from _return(picture, shares, needed)
    if ranks := _ranks(picture, is_waiting):
        yield PutFirst(ranks)


def spark_is_done(picture: Picture) -> bool:
    if (spark := picture.spark_load) is None:
        return True
    if not spark.waiting_tasks and picture.seconds_standing(CONTENT) >= SECONDS_OF_CONTENTMENT:
        return True
    return not spark.busy and picture.seconds_standing(QUIET) >= SECONDS_OF_QUIET


def _note_spark(picture: Picture, shares: Shares) -> Iterator[Action]:
    if spark := picture.spark_load:
        conditions = {
            QUIET: not spark.busy,
            WAITING: spark.waiting_tasks,
            CONTENT: not spark.waiting_tasks,
            ROOM: shares.free or not spark.busy,
            BESIDE_FREE_SLOTS: spark.waiting_tasks and shares.free,
        }
        yield from (Standing(it) for it, holds in conditions.items() if holds)


def _withdraw_requests(
    picture: Picture, shares: Shares, needed: set[str], is_waiting: bool
) -> Iterator[Action]:
    """Requests that Spark has not met yet are the cheapest thing to give up."""
    nodes, taken = picture.nodes(), shares.taken(with_queued=True)
    is_any_parked = any(it.is_parked for it in nodes)
    for node in reversed(picture.nodes(State.QUEUED)):
        would_take_a_parked_slot = is_any_parked and shares.size(node) and not node.claim.executor
        if would_take_a_parked_slot or (is_waiting and _is_beyond_share(shares, node, taken)):
            taken -= shares.size(node)
            yield Withdraw(node)
        elif is_waiting and _is_too_wide(picture, node):
            yield Withdraw(node)
    if not is_waiting:
        return
    taken = shares.taken(with_queued=False)
    for node in nodes:
        if node.slot is Slot.RETURNING and node.state in JOINED and not _is_owed(picture, node):
            is_unneeded = node.node_id not in needed and taken > shares.spare
            if is_unneeded or _is_beyond_share(shares, node, taken):
                taken -= shares.size(node)
                yield Withdraw(node)
                continue
        if node.slot is Slot.RETURNING and _is_too_wide(picture, node):
            yield Withdraw(node)


def _is_beyond_share(shares: Shares, node: Node, taken: float) -> bool:
    return bool(shares.size(node)) and taken - shares.size(node) >= shares.allowance


def _is_too_wide(picture: Picture, node: Node) -> bool:
    narrow = gathering_claim(picture, node)
    return narrow is not None and node.claim.tasks < narrow.tasks


def _leave(
    picture: Picture, shares: Shares, needed: set[str], is_waiting: bool
) -> Iterator[Action]:
    candidates = [
        it
        for it in picture.nodes(*JOINED)
        if it.slot in (Slot.HOLDING, Slot.LEAVING) and picture.can_park(it)
    ]
    if not is_waiting or picture.ray_load is None:
        yield from (Stay(it) for it in candidates if it.slot is Slot.LEAVING)
        return
    idle = {it.node_id for it in candidates if _has_no_task(picture, it)} - needed
    yield from (Standing(("no task", name)) for name in idle)
    taken = shares.taken(with_queued=False)
    candidates.sort(key=lambda it: (it.node_id not in idle, it.slot is Slot.HOLDING))
    for node in candidates:
        since_kept = picture.now - node.kept_at
        is_leaving = node.slot is Slot.LEAVING
        waited = picture.now - node.slot_since if is_leaving else 0
        if is_leaving and node.reason is Reason.IDLE and waited < _SECONDS_TO_COUNT_ON:
            taken -= shares.size(node) * (node.node_id in idle)  # its answer is a moment away
        elif node.node_id in idle and not (node.kept_by and since_kept < 1):
            if taken <= shares.spare:
                yield from [Stay(node)] * is_leaving
                continue
            taken -= shares.size(node)
            if not is_leaving and _has_idled(picture, node) and since_kept >= _IDLE_SECONDS:
                yield Leave(node, Reason.IDLE)
        elif not shares.must_leave(node, taken):
            if is_leaving:
                yield Stay(node)
            elif _is_due_a_look(picture, node):
                yield Leave(node, Reason.IDLE)  # which it refuses, saying why
        elif is_leaving and node.reason is Reason.SHARE:
            if waited >= _patience(node) and not node.kept_by and _idles_cpus(picture, node):
                yield Stay(node, kept_by=LONG_TASK)
            elif waited < _SECONDS_TO_COUNT_ON and not node.kept_by:
                taken -= shares.size(node)
        elif not node.kept_by or since_kept >= _pause(node):
            taken -= shares.size(node) * (not node.kept_by)
            yield Leave(node, Reason.SHARE)


def _has_no_task(picture: Picture, node: Node) -> bool:
    ray_node = picture.ray_load and picture.ray_load.nodes.get(node.ray_node_id or "")
    return bool(ray_node and not ray_node.is_computing)


def _has_idled(picture: Picture, node: Node) -> bool:
    assert picture.ray_load
    seconds = max(
        picture.ray_load.idle_seconds(node.ray_node_id),
        picture.seconds_standing(("no task", node.node_id)),
    )
    is_settled = picture.now - node.got_slots_at >= SECONDS_TO_SETTLE
    return is_settled and seconds >= (
        _IDLE_SECONDS_AFTER_RASHNESS if node.parked_rashly else _IDLE_SECONDS
    )


def _is_due_a_look(picture: Picture, node: Node) -> bool:
    """At what keeps its slots, so that the user can be told."""
    return (
        min(picture.seconds_standing(WAITING), picture.now - max(node.kept_at, node.got_slots_at))
        >= _SECONDS_BETWEEN_TRIES
    )


def _patience(node: Node) -> float:
    return float(SECONDS_TO_WAIT_FOR_TASKS * 2 ** min(node.times_kept, 20))


def _pause(node: Node) -> float:
    return SECONDS_TO_WAIT_FOR_TASKS if node.kept_by == LONG_TASK else _SECONDS_BETWEEN_TRIES


def _idles_cpus(picture: Picture, node: Node) -> bool:
    shape = picture.settings.plan.groups[node.group].shape
    return shape.cpus > 1 or bool(shape.gpus)


def _return(picture: Picture, shares: Shares, needed: set[str]) -> Iterator[Action]:
    parked = [it for it in picture.nodes(State.STARTING, *JOINED) if it.slot is Slot.PARKED]
    if not parked:
        return
    taken, spare = shares.taken(with_queued=False), {it.node_id for it in spare_workers(picture)}
    # Spark adds executors only while it is full, so a new worker needs the parked ones back.
    is_growing = picture.settings.plan.max_slots is not None and bool(picture.nodes(State.HELD))
    for node in sorted(parked, key=lambda it: it.node_id not in needed):
        if node.has_job or (
            node.failed_claims and picture.now - node.slot_since < _SECONDS_AFTER_A_FAILED_CLAIM
        ):
            continue
        if node.node_id in needed:
            returns = shares.may_take(node, taken)
        elif is_growing:
            returns = taken + shares.size(node) <= shares.spare
        else:
            has_room = taken + shares.size(node) <= shares.spare
            returns = has_room and spark_is_done(picture) and node.node_id not in spare
        if returns or (_is_owed(picture, node) and node.node_id not in spare):
            taken += shares.size(node)
            yield Reclaim(node, claim_for(picture, node, node.executor))


def _is_owed(picture: Picture, node: Node) -> bool:
    """Its slots, whatever Spark wants: it lost them, or its executor would be taken away."""
    return node.reason is Reason.LOST or may_lose_its_executor(picture, node)


def _ranks(picture: Picture, is_waiting: bool) -> dict[str, int]:
    ranks = {it.spark_job_group_id: -2 for it in picture.nodes() if it.slot is Slot.RETURNING}
    if is_waiting:
        coming = (it for it in picture.nodes(State.QUEUED, State.STARTING) if not it.may_boot)
        ranks |= {it.spark_job_group_id: -1 for it in coming}
    return ranks
