"""The half of sharing in which workers ask for slots, and take a request back."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot, State

from ..actions import Action, Reclaim, Tell, Withdraw
from ..state import Picture
from .claims import claim_for, gathering_claim, is_stranded
from .idleness import spare_workers
from .needs import is_overdue, is_pausing
from .shares import Shares, may_lose_its_executor, spark_is_done

# The cores that it has so far stand idle meanwhile. Doubled each time, as is the pause after it.
SECONDS_TO_GATHER = 30.0


def who_returns(picture: Picture, shares: Shares, needed: set[str]) -> Iterator[Action]:
    parked = [it for it in picture.nodes(State.STARTING, *JOINED) if it.slot is Slot.PARKED]
    if not parked:
        return
    taken, spare = shares.taken(), {it.node_id for it in spare_workers(picture)}
    # Spark adds executors only while it is full, so a new worker needs the parked ones back.
    is_growing = picture.settings.plan.max_slots is not None and bool(picture.nodes(State.HELD))
    is_done = spark_is_done(picture)
    for node in sorted(parked, key=lambda it: (it.node_id not in needed, it.slot_since)):
        if node.has_job or is_pausing(picture, node) or _is_on_its_way_out(picture, node):
            continue
        is_worth_keeping = node.node_id not in spare
        if node.node_id in needed:
            returns = shares.may_take(node, taken)
        else:
            has_room = taken + shares.size(node) <= shares.spare
            returns = has_room and (is_growing or (is_done and is_worth_keeping))
        if returns or (is_worth_keeping and _is_owed(picture, node)):
            taken += shares.size(node)
            yield Reclaim(node, claim_for(picture, node, node.executor))


def withdraw_new_workers(picture: Picture, shares: Shares, is_waiting: bool) -> Iterator[Action]:
    """Requests that Spark has not met yet are the cheapest thing to give up."""
    taken = shares.taken(with_queued=True)
    must_choose = picture.can_choose_executors and any(it.is_parked for it in picture.nodes())
    for node in reversed(picture.nodes(State.QUEUED, State.STARTING)):
        size, is_queued = shares.size(node), node.state is State.QUEUED
        if not size or node.may_boot:
            continue
        would_take_a_parked_slot = must_choose and not node.claim.executor
        # Slots that look free may be its own, until its task has checked in.
        is_beyond_share = is_waiting and taken - size >= shares.allowance and shares.free < size
        if is_queued and (would_take_a_parked_slot or is_beyond_share):
            taken -= size
            yield Withdraw(node)
        elif is_waiting and len(node.attempts) < node.claim.tasks:
            yield from _end_a_hopeless_request(picture, node, node.state_since)


def withdraw_returns(picture: Picture, shares: Shares, needed: set[str]) -> Iterator[Action]:
    """While Spark has tasks waiting."""
    nodes, taken = picture.nodes(*JOINED), shares.taken()
    held = picture.shared_slots(it for it in nodes if not it.is_parked)
    for node in (it for it in nodes if it.slot is Slot.RETURNING):
        size, is_counted = shares.size(node), not is_overdue(picture, node)
        others = taken - size if is_counted else held
        is_unneeded = node.node_id not in needed and others + size > shares.spare
        if size and (is_unneeded or others >= shares.allowance) and not _is_owed(picture, node):
            taken -= size * is_counted
            yield Withdraw(node)
        else:
            yield from _end_a_hopeless_request(picture, node, node.slot_since)


def _end_a_hopeless_request(picture: Picture, node: Node, asked_at: float) -> Iterator[Action]:
    narrow = gathering_claim(picture, node)
    patience = SECONDS_TO_GATHER * 2 ** min(node.times_short, 20)
    if narrow and node.claim.tasks < narrow.tasks:
        yield Withdraw(node)
    elif node.claim.tasks > 1 and picture.now - asked_at >= patience:
        yield Withdraw(node, pause=patience / 2)
        if not node.times_short:
            yield Tell(
                "slots_kept",
                f"Ray worker {node.node_id} needs {node.claim.tasks} slots at once, and a long "
                "Spark task keeps one of them. It will ask again. Narrower workers (cpus=1) "
                "would use the others meanwhile.",
            )


def _is_on_its_way_out(picture: Picture, node: Node) -> bool:
    is_empty = picture.ray_load and picture.ray_load.idle_seconds(node.ray_node_id)
    return node.state is State.DRAINING and bool(is_empty or is_stranded(node))


def _is_owed(picture: Picture, node: Node) -> bool:
    """Its slots, whatever Spark wants: it lost them, or its executor would be taken away."""
    return node.reason is Reason.LOST or may_lose_its_executor(picture, node)
