"""Gives idle workers' slots to Spark while it has tasks waiting."""

from __future__ import annotations

import time
from collections.abc import Callable

from ray_on_spark_server.jobs import SparkLoad
from ray_on_spark_server.nodes import Cause, Ending, Node, State
from ray_on_spark_server.registry import Registry

from ..control.load import Load
from ..reporting.events import EventLog
from ..units import counted
from .scaler import Scaler

SECONDS_BEFORE_LENDING = 3.0
SECONDS_BEFORE_WARNING = 8.0
# Longer than the gap between two stages or jobs of one query.
SECONDS_OF_QUIET = 5.0
# For a Spark job that runs on, such as a stream, without wanting more slots than it has.
SECONDS_OF_CONTENTMENT = 30.0
_IDLE_SECONDS = 2.0  # a worker is also idle between two tasks, and before its first


class Lender:
    def __init__(
        self,
        enabled: bool,
        registry: Registry,
        scaler: Scaler,
        events: EventLog,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.enabled = enabled
        self.lending = False
        self._registry = registry
        self._scaler = scaler
        self._events = events
        self._clock = clock
        self._warned = False
        self._waiting_since: float | None = None
        self._blocked_since: float | None = None
        self._last_waiting = self._last_busy = clock()

    def tick(self, spark: SparkLoad, load: Load) -> None:
        now = self._clock()
        if spark.busy:
            self._last_busy = now
        if not spark.waiting_tasks:
            self._waiting_since = self._blocked_since = None
            if (
                now - self._last_busy >= SECONDS_OF_QUIET
                or now - self._last_waiting >= SECONDS_OF_CONTENTMENT
            ):
                self._take_back()
            return
        self._last_waiting = now
        if self._waiting_since is None:
            self._waiting_since = now
        if self.enabled and now - self._waiting_since >= SECONDS_BEFORE_LENDING:
            self._lend(spark.waiting_tasks, load)
        if spark.running_tasks or not (holders := self._holders()):
            self._blocked_since = None
        elif self._blocked_since is None:
            self._blocked_since = now
        elif now - self._blocked_since >= SECONDS_BEFORE_WARNING and not self._warned:
            self._warned = True
            self._warn(spark, holders, load)

    def _lend(self, waiting_tasks: int, load: Load) -> None:
        groups = self._scaler.groups
        leaving = [
            node
            for node in self._registry.nodes(State.DRAINING, State.STOPPING)
            if node.attempts and node.ending and node.ending.cause is Cause.LENT
        ]
        wanted = waiting_tasks - sum(groups[node.group].slots for node in leaving)
        running = self._registry.nodes(State.RUNNING)
        for node in sorted(running, key=lambda it: -load.idle_seconds(it.ray_node_id)):
            if wanted <= 0 or load.idle_seconds(node.ray_node_id) < _IDLE_SECONDS:
                break
            # First, so that neither a replacement nor a queued node can take the freed slot.
            self._hold_new_nodes()
            if self._scaler.remove_if_idle(node, Cause.LENT):
                wanted -= groups[node.group].slots

    def _hold_new_nodes(self) -> None:
        if not self.lending:
            self.lending = True
            self._registry.set_lending(True)
            self._events.record(
                "lending", "Spark has tasks waiting: idle workers lend their slots."
            )
        for node in self._registry.nodes(State.QUEUED):
            self._registry.stop(node.node_id, Ending(Cause.LENT))

    def _take_back(self) -> None:
        self._warned = False
        if self.lending:
            self.lending = False
            self._registry.set_lending(False)
            self._events.record("returning", "Spark is done with the lent slots: workers return.")

    def _holders(self) -> list[Node]:
        return self._registry.nodes(State.RUNNING, State.DRAINING)

    def _warn(self, spark: SparkLoad, holders: list[Node], load: Load) -> None:
        shown = ", ".join(f"{it.node_id} ({_holding(it, load)})" for it in holders[:10])
        more = f" and {len(holders) - 10} more" if len(holders) > 10 else ""
        switch = "" if self.enabled else " lend_to_spark=True,"
        self._events.record(
            "spark_blocked",
            f"Spark has {counted(spark.waiting_tasks, 'task')} waiting and none running, while "
            f"Ray workers hold its slots: {shown}{more}. Let that work finish, end those actors, "
            "drop those objects or call cluster.scale(n, force=True); or start the cluster with"
            f"{switch} reserve_for_spark=1 or fewer workers.",
        )


def _holding(node: Node, load: Load) -> str:
    ray_node = load.nodes.get(node.ray_node_id or "")
    if ray_node is None or ray_node.idle_seconds:
        return "idle"
    in_use = {
        name for name, total in ray_node.total.items() if ray_node.available.get(name, 0) < total
    }
    return "objects or actors" if in_use == {"object_store_memory"} else "tasks or actors"
