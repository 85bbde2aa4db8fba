"""Writes the events that follow from nodes changing state."""

from __future__ import annotations

import threading
from collections import Counter, deque

from ray_on_spark_server.nodes import Node, State

from ..config.units import counted
from ..sizing.plan import ClusterPlan, NodeShape
from .events import EventLog


class NodeEvents:
    def __init__(self, events: EventLog, plan: ClusterPlan) -> None:
        self._events = events
        self._plan = plan
        self._changes: deque[Node] = deque()
        self._running: dict[str, NodeShape] = {}
        self._lock = threading.Lock()

    def note(self, node: Node) -> None:
        """Called under the registry's lock, so it only remembers."""
        self._changes.append(node)

    def tell_changes(self) -> None:
        with self._lock:
            if not self._changes:
                return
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
