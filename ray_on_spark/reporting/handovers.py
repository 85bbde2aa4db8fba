"""Writes the events for slots that change hands: the first of each kind, and then a count."""

from __future__ import annotations

from collections import Counter, deque

from ray_on_spark_server.nodes import Node, Reason, Slot

from ..config.units import counted
from .events import EventLog

SECONDS_BETWEEN_COUNTS = 600.0


class HandoverEvents:
    def __init__(self, events: EventLog) -> None:
        self._events = events
        self._changes: deque[Node] = deque()
        self._since: float | None = None
        self._counts: Counter[Reason | None] = Counter()  # None: returns

    def note(self, before: Node, node: Node) -> None:
        """Called under the registry's lock, so it only remembers."""
        if before.is_parked != node.is_parked:
            self._changes.append(node)

    def tell(self, now: float | None) -> None:
        """Without `now`, a count is not yet due."""
        while self._changes:
            node = self._changes.popleft()
            self._tell_count_if_due(node.slot_since)
            reason = node.reason if node.slot is Slot.PARKED else None
            self._since = node.slot_since if self._since is None else self._since
            self._counts[reason] += 1
            if self._counts[reason] > 1:
                continue
            if reason:
                message = f"Ray worker {node.node_id} is parked, and keeps what it holds: {reason}."
                self._events.record("lending", message, node_id=node.node_id, reason=reason.value)
            else:
                message = f"Ray worker {node.node_id} has its Spark slots back."
                self._events.record("returning", message, node_id=node.node_id)
        if now is not None:
            self._tell_count_if_due(now)

    def _tell_count_if_due(self, now: float) -> None:
        if self._since is None or now - self._since < SECONDS_BETWEEN_COUNTS:
            return
        counts, self._counts, self._since = self._counts, Counter(), None
        if max(counts.values()) > 1:
            returned = counts.pop(None, 0)
            parked = counts.total()
            reasons = "".join(f" {count} x {reason}." for reason, count in counts.items())
            self._events.record(
                "handovers",
                f"In {SECONDS_BETWEEN_COUNTS / 60:g} minutes, workers returned "
                f"{counted(returned, 'time')} and parked {counted(parked, 'time')}.{reasons}",
                parked=parked,
                returned=returned,
            )
