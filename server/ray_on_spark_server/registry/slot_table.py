"""Who holds which of Spark's slots: a worker gives its own up, and asks for them again."""

from __future__ import annotations

from typing import Any

from ..nodes import JOINED, SLOT_TRANSITIONS, Claim, Node, Reason, Slot, State
from .node_table import NodeTable


class SlotTable(NodeTable):
    """Each Spark job of a node belongs to one epoch, and its tasks leave once that is over."""

    # Decisions, of the loop

    def leave(self, node_id: str, reason: Reason) -> None:
        """Closes the worker's cordon. It keeps its slots until `cordon_answered` finds it clear."""
        with self._changed:
            node = self._live.get(node_id)
            if node and node.state in JOINED and node.slot in (Slot.HOLDING, Slot.LEAVING):
                self._shift(node, Slot.LEAVING, reason=reason, cordon_order=node.cordon_order + 1)

    def stay(self, node_id: str, kept_by: str = "") -> None:
        """`kept_by` is what it gave up waiting for."""
        with self._changed:
            if (node := self._live.get(node_id)) and node.slot is Slot.LEAVING:
                if kept_by:
                    node = node.but(
                        kept_by=kept_by, kept_at=self._clock(), times_kept=node.times_kept + 1
                    )
                self._shift(node, Slot.HOLDING)

    def reclaim(self, node_id: str, claim: Claim) -> Node | None:
        """The node, if a new Spark job is now to be submitted for it."""
        with self._changed:
            node = self._live.get(node_id)
            if not node or node.slot is not Slot.PARKED or node.has_job:
                return None
            if node.state is State.STOPPING:
                return None
            is_soon = self._clock() - node.slot_since < self._timings().parked_too_soon_within
            was_rash = is_soon and node.reason is Reason.IDLE
            job = self._new_job(node, claim)
            return self._shift(node, Slot.RETURNING, parked_rashly=was_rash, **job)

    def withdraw(self, node_id: str, problem: str = "", pause: float = 0) -> None:
        """Takes back a request for slots that has not been met.

        A `problem` counts against the node, and a `pause` as having come short.
        """
        with self._changed:
            if node := self._live.get(node_id):
                self._withdraw(node.but(times_short=node.times_short + bool(pause)), problem, pause)

    # Wishes, of a transfer

    def lift_cordons(self, seconds: float) -> None:
        """For so long, the workers that wait for their slots may start work without them."""
        with self._changed:
            for node in [it for it in self._live.values() if it.slot is Slot.RETURNING]:
                self._update(node, open_until=self._clock() + seconds)
            self._wake_loop()

    # Facts, from Ray

    def cordon_answered(self, node_id: str, order: int, clear: bool | None, kept_by: str) -> None:
        """`clear` is None while tasks still run, and False if the worker must stay."""
        with self._changed:
            node = self._live.get(node_id)
            if not node or node.slot is not Slot.LEAVING or node.cordon_order != order:
                return
            if node.state not in JOINED:
                return
            now = self._clock()
            if clear:
                took = now - node.slot_since
                self._park(node, handover_seconds=took, kept_by="", times_kept=0)
            elif clear is None:
                self._update(node, kept_by=kept_by)
            else:
                self._shift(node, Slot.HOLDING, kept_by=kept_by, kept_at=now)

    # Under the lock

    def _new_job(self, node: Node, claim: Claim) -> dict[str, Any]:
        return {"claim": claim, "job_epoch": node.epoch, "job_cancelled": False}

    def _got_slots(self, node: Node) -> None:
        now = self._clock()
        took = now - node.slot_since
        got = {"got_slots_at": now, "got_epoch": node.epoch, "handover_seconds": took}
        forgiven = {"failed_claims": (), "times_short": 0, "misses": 0}
        self._shift(node, Slot.HOLDING, has_queue=False, **got, **forgiven)

    def _lost_slots(self, node: Node, problem: str = "") -> None:
        """Through no decision of ours. The worker is unharmed."""
        if node.slot is Slot.RETURNING:
            self._withdraw(node, problem)
        elif node.slot is not Slot.PARKED:
            self._park(node, reason=Reason.LOST, cordon_order=node.cordon_order + 1)

    def _withdraw(self, node: Node, problem: str = "", pause: float = 0) -> None:
        pause = pause or self._timings().pause_after_failed_claim * bool(problem)
        node = node.but(may_ask_at=self._clock() + pause)
        if node.state is State.QUEUED or (node.state is State.STARTING and not node.may_boot):
            unplaced: dict[str, Any] = {
                "attempts": {},
                "host": None,
                "executor": None,
                "heard_at": None,
            }
            self._move(node, State.HELD, epoch=node.epoch + 1, **unplaced)
            self._wake_tasks(node)
        elif node.slot is Slot.RETURNING and node.state is not State.STOPPING:
            self._park(node, failed_claims=node.failed_claims + (problem,) * bool(problem))

    def _park(self, node: Node, **changes: Any) -> None:
        changes["attempts"] = dict(list(node.attempts.items())[:1])
        self._shift(node, Slot.PARKED, epoch=node.epoch + 1, has_queue=False, **changes)
        self._wake_tasks(node)

    def _shift(self, node: Node, slot: Slot, **changes: Any) -> Node:
        if slot not in SLOT_TRANSITIONS[node.slot]:
            raise AssertionError(f"{node.node_id} cannot go from {node.slot} to {slot}")
        before, node = node, self._update(node, slot=slot, slot_since=self._clock(), **changes)
        self._on_handover(before, node)
        self._wake_loop()
        return node
