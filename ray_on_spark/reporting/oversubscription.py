"""Keeps account of when the engines computed in more slots than there are."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import dataclass
from typing import Any

from ..config.units import counted
from ..control.state import ClusterState
from .usage import format_span

_SECONDS_THAT_END_A_PERIOD = 2.0  # a shorter pause is a gap between two tasks
_SECONDS_BETWEEN_SUMS = 600.0


@dataclass
class _Sum:
    began_at: float
    seconds: float = 0.0
    most_slots: int = 0
    periods: int = 1


class OversubscriptionLog:
    """Adds up the time, and queues events.

    The first period in ten minutes gets one event when it begins and one when it has ended. The
    rest are added up in one event at the end of that time.
    """

    def __init__(self) -> None:
        self.seconds = self.slot_seconds = 0.0
        self._slots, self._noted_at, self._last_seen_at = 0, 0.0, 0.0
        self._period: _Sum | None = None
        self._later: _Sum | None = None  # the periods after the first of these ten minutes
        self._events: deque[tuple[str, str, dict[str, Any]]] = deque()
        self._lock = threading.Lock()

    def note(self, cluster: ClusterState) -> None:
        """Call it in each pass of the loop. What it finds counts until the next call."""
        now, slots = cluster.now, cluster.oversubscribed_slots
        with self._lock:
            if self._slots and self._period:
                passed = min(now - self._noted_at, cluster.timings.reading_max_age)
                self.seconds += passed
                self.slot_seconds += passed * self._slots
                self._period.seconds += passed
                self._last_seen_at = now
            self._slots, self._noted_at = slots, now
            if slots:
                self._period = self._period or self._begin(now, slots)
                self._period.most_slots = max(self._period.most_slots, slots)
            elif now - self._last_seen_at >= _SECONDS_THAT_END_A_PERIOD:
                self._end_period()
                if self._later and now - self._later.began_at >= _SECONDS_BETWEEN_SUMS:
                    self._end_sum()

    def close(self) -> None:
        with self._lock:
            self._slots = 0
            self._end_period()
            self._end_sum()

    def take_events(self) -> list[tuple[str, str, dict[str, Any]]]:
        """The kind, message and details of each new event."""
        return [self._events.popleft() for _ in range(len(self._events))]

    def _begin(self, now: float, slots: int) -> _Sum:
        if self._later is None:
            message = (
                f"So that neither engine waits, they compute in {counted(slots, 'slot')} more "
                "than there are, until a slot comes free."
            )
            self._events.append(("oversubscribed", message, {"slots": slots}))
        return _Sum(now)

    def _end_period(self) -> None:
        period, self._period = self._period, None
        if period is None:
            return
        if self._later is None:
            self._later = _Sum(period.began_at, periods=0)
            self._queue(period)
        else:
            self._later.seconds += period.seconds
            self._later.most_slots = max(self._later.most_slots, period.most_slots)
            self._later.periods += 1

    def _end_sum(self) -> None:
        later, self._later = self._later, None
        if later and later.periods:
            self._queue(later)

    def _queue(self, ended: _Sum) -> None:
        message = (
            f"The cores were oversubscribed by up to {counted(ended.most_slots, 'slot')} for "
            f"{format_span(ended.seconds)}, in {counted(ended.periods, 'period')}."
        )
        details = {"seconds": round(ended.seconds, 3), "slots": ended.most_slots}
        self._events.append(("oversubscription", message, details | {"periods": ended.periods}))
