"""The half of sharing in which workers give their slots up."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot

from ..actions import Action, Leave, Standing, Stay
from ..state import Picture
from .needs import SECONDS_TO_SETTLE
from .shares import WAITING, Shares, is_computing

# A worker is also idle between two tasks. More, after it was parked just before it was needed.
_IDLE_SECONDS, _IDLE_SECONDS_AFTER_RASHNESS = 0.15, 1.0
# After this, a worker that waits for its tasks is not counted on, and another is asked too.
_SECONDS_TO_COUNT_ON = 3.0
# It leaves CPUs unused meanwhile, and its tasks may be waiting for those. Doubled each time.
SECONDS_TO_WAIT_FOR_TASKS = 30.0
_SECONDS_BETWEEN_TRIES = 5.0
LONG_TASK = "a long task"


def who_leaves(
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
    idle = {it.node_id for it in candidates if is_computing(picture, it) is False} - needed
    yield from (Standing(("no task", name)) for name in idle)
    taken = shares.taken()
    candidates.sort(key=lambda it: (it.node_id not in idle, it.slot is Slot.HOLDING))
    for node in candidates:
        since_kept = picture.now - node.kept_at
        is_leaving = node.slot is Slot.LEAVING
        waited = picture.now - node.slot_since if is_leaving else 0
        if is_leaving and node.reason is Reason.IDLE and waited < _SECONDS_TO_COUNT_ON:
            taken -= shares.size(node) * (node.node_id in idle)  # its answer is a moment away
        elif node.node_id in idle and not (node.kept_by and since_kept < 1):
            if taken <= shares.spare:
                if is_leaving:
                    yield Stay(node)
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
    unseen = picture.now - max(node.kept_at, node.got_slots_at)
    is_due = min(picture.seconds_standing(WAITING), unseen) >= _SECONDS_BETWEEN_TRIES
    return is_due and bool(is_computing(picture, node))


def _patience(node: Node) -> float:
    return float(SECONDS_TO_WAIT_FOR_TASKS * 2 ** min(node.times_kept, 20))


def _pause(node: Node) -> float:
    return SECONDS_TO_WAIT_FOR_TASKS if node.kept_by == LONG_TASK else _SECONDS_BETWEEN_TRIES


def _idles_cpus(picture: Picture, node: Node) -> bool:
    shape = picture.settings.plan.groups[node.group].shape
    return shape.cpus > 1 or bool(shape.gpus)
