"""Writes the events for conditions that last: each once, even if it lets up briefly."""

from __future__ import annotations

from collections.abc import Sequence

from ray_on_spark_server.nodes import State

from ..control.state import Picture
from .events import EventLog
from .problems import problems_of_nodes, problems_of_readings
from .status import Demand
from .status_builder import slots, why_in_its_state

_SECONDS_TO_COUNT_AS_STANDING = {
    "infeasible": 1.0,
    "at_maximum": 3.0,
    "waiting": 3.0,
    "degraded": 0.0,
}
_SECONDS_TO_FORGET = 60.0

# An event's kind, and what it is about.
_Key = tuple[str, str]


class ConditionEvents:
    def __init__(self, events: EventLog) -> None:
        self._events = events
        self._first_seen: dict[_Key, float] = {}
        self._told_and_last_seen: dict[_Key, float] = {}

    def tell(self, picture: Picture, demand: Sequence[Demand]) -> None:
        now, present = picture.now, _conditions(picture, demand)
        self._first_seen = {key: self._first_seen.get(key, now) for key in present}
        told = self._told_and_last_seen = {
            key: now if key in present else seen
            for key, seen in self._told_and_last_seen.items()
            if key in present or now - seen < _SECONDS_TO_FORGET
        }
        for key, message in present.items():
            if (
                key not in told
                and now - self._first_seen[key] >= _SECONDS_TO_COUNT_AS_STANDING[key[0]]
            ):
                told[key] = now
                self._events.record(key[0], message)


def _conditions(picture: Picture, demand: Sequence[Demand]) -> dict[_Key, str]:
    present: dict[_Key, str] = {}
    for it in demand:
        if it.verdict in ("infeasible", "at maximum"):
            key = (it.verdict.replace(" ", "_"), it.description)
            present[key] = f"Pending: {it.count} x {it.description}. {it.reason}"
    for group, node in {it.group: it for it in picture.nodes(State.QUEUED)}.items():
        reason = why_in_its_state(node, picture, slots(picture))
        present["waiting", group] = f"A worker of group {group!r} is {reason}."
    present |= {("degraded", it): f"Ray node {it}" for it in problems_of_nodes(picture)}
    return present | {("degraded", key): it for key, it in problems_of_readings(picture).items()}
