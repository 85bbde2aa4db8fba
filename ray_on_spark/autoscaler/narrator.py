"""Writes the events that follow from nodes changing state and from conditions that last."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping

from ray_on_spark_server.nodes import Node, State

from ..reporting.events import EventLog
from ..reporting.status import ClusterStatus
from ..sizing.plan import ClusterPlan, NodeShape
from ..units import counted

_SECONDS_TO_COUNT_AS_STANDING = {
    "infeasible": 1.0,
    "at_maximum": 3.0,
    "waiting": 3.0,
    "degraded": 0.0,
}
_SECONDS_TO_FORGET = 60.0


class Narrator:
    def __init__(
        self, events: EventLog, plan: ClusterPlan, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._events = events
        self._plan = plan
        self._clock = clock
        self._changes: deque[Node] = deque()
        self._running: dict[str, NodeShape] = {}
        self._lock = threading.Lock()
        self._first_seen: dict[tuple[str, str], float] = {}
        self._told_and_last_seen: dict[tuple[str, str], float] = {}

    def note(self, node: Node) -> None:
        """Called under the registry's lock, so it only remembers."""
        self._changes.append(node)

    def tell_changes(self) -> None:
        with self._lock:
            size_before = self._size()
            added: Counter[str] = Counter()
            ended = []
            while self._changes:
                node = self._changes.popleft()
                if node.state is State.RUNNING:
                    added[node.group] += 1
                    self._running[node.node_id] = self._plan.groups[node.group].shape
                elif node.state is State.ENDED:
                    ended.append(node)
                    self._running.pop(node.node_id, None)
            for group, count in added.items():
                message = f"Added {counted(count, 'worker')} to group {group!r}."
                self._events.record("added", message, group=group, count=count)
            for node in ended:
                self._tell_ending(node)
            if (size := self._size()) != size_before:
                parts = (
                    counted(amount, name)
                    for name, amount in size.items()
                    if amount or name == "CPU"
                )
                self._events.record("resized", f"Resized to {', '.join(parts)}.", **size)

    def tell_conditions(self, status: ClusterStatus) -> None:
        """Each once, however long it stands and even if it lets up briefly."""
        present: dict[tuple[str, str], str] = {}
        for demand in status.all_demand():
            if demand.verdict in ("infeasible", "at maximum"):
                key = (demand.verdict.replace(" ", "_"), demand.description)
                present[key] = f"Pending: {demand.count} x {demand.description}. {demand.reason}"
        for node in status.nodes:
            if node.state == "queued":
                present["waiting", node.group] = (
                    f"A worker of group {node.group!r} is {node.reason}."
                )
        present |= {("degraded", it): f"Ray node {it}" for it in status.problems}
        self._tell_once(present)

    def _tell_once(self, present: Mapping[tuple[str, str], str]) -> None:
        now = self._clock()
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

    def _tell_ending(self, node: Node) -> None:
        ending = node.ending
        assert ending
        where = f" on {node.host}" if node.host else ""
        verb = "failed" if ending.failed else "removed"
        self._events.record(
            verb,
            f"Ray worker {node.node_id}{where} {verb}: {ending.cause}. {ending.detail}".strip(),
            node_id=node.node_id,
            group=node.group,
            cause=ending.cause.value,
            exit_code=ending.exit_code,
        )

    def _size(self) -> dict[str, int]:
        shapes = [shape.ray_resources() for shape in (self._plan.head, *self._running.values())]
        return {name: sum(it.get(name, 0) for it in shapes) for name in ("CPU", "GPU", "TPU")}
