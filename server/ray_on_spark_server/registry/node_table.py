"""Nodes by their ids, under one lock: the live ones, and the last that ended."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from ..nodes import TRANSITIONS, Node, State, WakeupAddress
from .timings import RegistryTimings


class NodeTable:
    """What may change a node, and when, is the business of `Registry`."""

    _timings: Callable[[], RegistryTimings]

    def __init__(
        self,
        cluster_id: str,
        on_change: Callable[[Node], None],
        on_handover: Callable[[Node, Node], None],
        wake_task: Callable[[WakeupAddress], None],
        wake_loop: Callable[[], object],
        clock: Callable[[], float],
        history_limit: int,
    ) -> None:
        self._job_prefix = f"ray-on-spark-{cluster_id}-"
        self._on_change = on_change
        self._on_handover = on_handover
        self._wake_task = wake_task
        self._wake_loop = wake_loop
        self._clock = clock
        self._history_limit = history_limit
        self._changed = threading.Condition()
        self._live: dict[str, Node] = {}
        self._history: OrderedDict[str, Node] = OrderedDict()
        self._numbers = itertools.count(1)

    def nodes(self, *states: State, group: str | None = None) -> list[Node]:
        """Live nodes, oldest first."""
        with self._changed:
            return [
                node
                for node in self._live.values()
                if (not states or node.state in states) and group in (None, node.group)
            ]

    def listing(self) -> list[dict[str, str | None]]:
        """Only text, which the garbage collector ignores: it would pause a large reply."""
        with self._changed:
            return [
                {
                    "node_id": node.node_id,
                    "spark_job_group_id": node.spark_job_group_id,
                    "group": node.group,
                    "state": node.state.value,
                    "host": node.host,
                    "ray_node_id": node.ray_node_id,
                }
                for node in self._live.values()
            ]

    def is_empty(self) -> bool:
        with self._changed:
            return not self._live

    def find(self, node_id: str) -> Node | None:
        with self._changed:
            return self._live.get(node_id) or self._history.get(node_id)

    def find_by_job_group(self, spark_job_group_id: str) -> Node | None:
        node = self.find(spark_job_group_id.removeprefix(self._job_prefix))
        return node if node and node.spark_job_group_id == spark_job_group_id else None

    def history(self) -> list[Node]:
        with self._changed:
            return list(self._history.values())

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, timeout))

    # Under the lock

    def _add(self, group: str, now: float) -> str:
        node_id = f"{group}-{next(self._numbers)}"
        self._live[node_id] = Node(node_id, group, self._job_prefix + node_id, now, now)
        return node_id

    def _update(self, node: Node, **changes: Any) -> Node:
        record = self._live if node.node_id in self._live else self._history
        record[node.node_id] = node = node.but(**changes)
        return node

    def _wake_tasks(self, node: Node) -> None:
        for address in node.attempts.values():
            self._wake_task(address)

    def _move(self, node: Node, state: State, **changes: Any) -> Node:
        if state not in TRANSITIONS[node.state]:
            raise AssertionError(f"{node.node_id} cannot go from {node.state} to {state}")
        node = self._update(node, state=state, state_since=self._clock(), **changes)
        if state is State.ENDED:
            self._history[node.node_id] = self._live.pop(node.node_id)
            if len(self._history) > self._history_limit:
                self._history.popitem(last=False)
        self._on_change(node)
        self._wake_loop()
        self._changed.notify_all()
        return node
