"""The loop's last step: the events, and the samples for the status page's chart."""

from __future__ import annotations

import threading
from collections import deque

from ray_on_spark_server.nodes import State

from ..control.state import Phase, Picture
from .conditions import ConditionEvents
from .demand import pending_demand
from .events import Event, EventLog
from .handovers import HandoverEvents
from .node_events import NodeEvents
from .status import DEMAND_LIMIT

_SAMPLES = 1000


class Reporter:
    """The loop only hands over, with `show` and `tell`: the user's log may be on a slow mount."""

    def __init__(
        self, events: EventLog, node_events: NodeEvents, handovers: HandoverEvents
    ) -> None:
        # Time, running workers and pending requests, at each change.
        self.samples: deque[tuple[float, int, int]] = deque(maxlen=_SAMPLES)
        self._events = events
        self._node_events = node_events
        self._handovers = handovers
        self._conditions = ConditionEvents(events)
        self._picture: Picture | None = None
        self._untold: deque[tuple[str, str]] = deque()
        self._telling = threading.Lock()

    def show(self, picture: Picture) -> None:
        self._picture = picture

    def tell(self, kind: str, message: str) -> None:
        """What goes wrong because the cluster is closing is no news."""
        if not (self._picture and self._picture.phase is Phase.CLOSING):
            self._untold.append((kind, message))

    def report(self) -> None:
        picture = self._picture
        if picture is None or picture.phase in (Phase.ASSEMBLING, Phase.CLOSING):
            return
        self.flush()
        demand = [it for kind in pending_demand(picture) for it in kind[:DEMAND_LIMIT]]
        self._conditions.tell(picture, demand)
        pending = sum(it.count for it in demand if it.verdict != "met")
        sample = (len(picture.nodes(State.RUNNING)), pending)
        if not self.samples or self.samples[-1][1:] != sample:
            self.samples.append((picture.now, *sample))

    def flush(self) -> None:
        with self._telling:
            while self._untold:
                self._events.record(*self._untold.popleft())
            self._handovers.tell(self._picture.now if self._picture else None)
        self._node_events.tell_changes()

    def events(self) -> list[Event]:
        self.flush()
        return self._events.all()
