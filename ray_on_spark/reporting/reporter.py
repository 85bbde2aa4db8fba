"""The loop's last step: the events, and the samples for the status page's chart."""

from __future__ import annotations

from collections import deque

from ray_on_spark_server.nodes import State

from ..control.picture import Phase, Picture
from .conditions import ConditionEvents
from .demand import pending_demand
from .events import Event, EventLog
from .node_events import NodeEvents
from .status import DEMAND_LIMIT

_SAMPLES = 1000
# A little under the loop's pace at rest. Workers that join within it share one event.
_SECONDS_BETWEEN_REPORTS = 0.9


class Reporter:
    def __init__(self, events: EventLog, node_events: NodeEvents) -> None:
        # Time, running workers and pending requests, at each change.
        self.samples: deque[tuple[float, int, int]] = deque(maxlen=_SAMPLES)
        self._events = events
        self._node_events = node_events
        self._conditions = ConditionEvents(events)
        self._reported_at = float("-inf")

    def report(self, picture: Picture) -> None:
        is_due = picture.now - self._reported_at >= _SECONDS_BETWEEN_REPORTS
        if not is_due or picture.phase in (Phase.ASSEMBLING, Phase.CLOSING):
            return
        self._reported_at = picture.now
        self._node_events.tell_changes()
        demand = [it for kind in pending_demand(picture) for it in kind[:DEMAND_LIMIT]]
        self._conditions.tell(picture, demand)
        pending = sum(it.count for it in demand if it.verdict != "met")
        sample = (len(picture.nodes(State.RUNNING)), pending)
        if not self.samples or self.samples[-1][1:] != sample:
            self.samples.append((picture.now, *sample))

    def events(self) -> list[Event]:
        self._node_events.tell_changes()
        return self._events.all()
