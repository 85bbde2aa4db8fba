"""The bounds of each group, and the removals that Ray's autoscaler does not make or explain."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Mapping
from typing import Protocol

from ray_on_spark_server.nodes import LISTED, WAITING, Cause, Ending, Node, State
from ray_on_spark_server.registry import Registry

from ..config import WorkerGroup
from ..control.load import Load
from ..errors import ConfigError, RayOnSparkError
from ..sizing.plan import ClusterPlan, GroupPlan

_SECONDS_WITHOUT_DEMAND = 3.0
_SCALED_DOWN = "the cluster was scaled down"
_STALENESS = 3.0  # how far our last reading of a node's idle time may lag the autoscaler's


class HeadUnavailable(RayOnSparkError):
    """The head did not answer."""


class Gcs(Protocol):
    """Each call raises HeadUnavailable if the head does not answer."""

    def load(self) -> Load: ...

    def drain(self, ray_node_id: str, only_if_idle: bool, why: str) -> bool: ...

    def death(self, node_id: str) -> tuple[str, str] | None: ...


class Scaler:
    def __init__(
        self,
        plan: ClusterPlan,
        registry: Registry,
        gcs: Gcs,
        publish: Callable[[Mapping[str, GroupPlan]], None],
    ) -> None:
        """`publish` hands bounds to Ray's autoscaler."""
        self.groups = dict(plan.groups)
        self._cluster_maximum = plan.max_workers
        self._registry = registry
        self._gcs = gcs
        self._publish = publish
        self._lock = threading.RLock()
        self._last_idle: dict[str, float] = {}
        self._surplus_since: dict[str, float] = {}

    def set_bounds(
        self, name: str | None, minimum: int | None, maximum: int | None, force: bool
    ) -> tuple[str, GroupPlan]:
        with self._lock:
            name, new = self._checked(name, minimum, maximum)
            # Ray force-stops nodes above its maximum, so that comes down only after the drains.
            ceiling = max(new.max_workers, self.groups[name].max_workers)
            self._registry.set_maximum(name, ceiling)
            self._publish({**self.groups, name: dataclasses.replace(new, max_workers=ceiling)})
            self._registry.set_maximum(name, new.max_workers)
            self._shrink(name, new.max_workers, force)
            self.groups = {**self.groups, name: new}
            self._publish(self.groups)
            return name, new

    def remove_if_idle(self, node: Node, cause: Cause) -> bool:
        """The raylet itself decides, so work that arrived a moment ago is safe."""
        assert node.ray_node_id
        with self._lock:
            if accepted := self._gcs.drain(node.ray_node_id, True, cause.value):
                self._registry.drain(node.node_id, Ending(cause))
            return accepted

    def tidy(self, load: Load, enforce_idle_timeouts: bool) -> None:
        """Autoscaler v1 has one idle timeout for all groups; shorter ones are enforced here."""
        with self._lock:
            self._last_idle = {
                it.node_id: load.idle_seconds(it.ray_node_id)
                if it.ray_node_id in load.nodes
                else self._last_idle.get(it.node_id, 0.0)
                for it in self._registry.nodes(State.RUNNING)
            }
            longest = max(group.idle_timeout for group in self.groups.values())
            for name, group in self.groups.items():
                self._cancel_unwanted(name, group, load)
                if enforce_idle_timeouts and group.idle_timeout < longest:
                    self._remove_idle(name, group, load)

    def explain(self, node: Node) -> Ending:
        """Why Ray removed a node: in its own words where it has any, or else inferred."""
        with self._lock:
            reason, message = "", ""
            if node.ray_node_id:
                try:
                    reason, message = self._gcs.death(node.node_id) or ("", "")
                except HeadUnavailable as error:
                    if self._infer(node) is Cause.OUTDATED:  # nothing but a fault accounts for it
                        return Ending(Cause.CONTACT_LOST, f"Why Ray removed it is unknown. {error}")
            if reason == "UNEXPECTED_TERMINATION":
                silent = "health check" in message
                return Ending(Cause.CONTACT_LOST if silent else Cause.CRASHED, message)
            if reason == "AUTOSCALER_DRAIN_IDLE":
                return Ending(Cause.IDLE)
            if reason == "AUTOSCALER_DRAIN_PREEMPTED":
                if message == _SCALED_DOWN:
                    return Ending(Cause.ASKED_FOR, message)
                return Ending(Cause.TERMINATED, f"Someone drained it: {message}")
            if "SIGTERM" in message:
                return Ending(Cause.TERMINATED, "Its raylet was sent SIGTERM.")
            return Ending(self._infer(node))

    def _infer(self, node: Node) -> Cause:
        listed, group = self._registry.nodes(*LISTED), self.groups[node.group]
        if sum(it.group == node.group for it in listed) > group.max_workers:
            return Cause.GROUP_MAXIMUM
        if self._cluster_maximum is not None and len(listed) > self._cluster_maximum:
            return Cause.CLUSTER_MAXIMUM
        if node.ray_node_id is None:
            return Cause.NO_DEMAND
        if self._last_idle.get(node.node_id, 0.0) + _STALENESS >= group.idle_timeout:
            return Cause.IDLE
        return Cause.OUTDATED

    def _checked(
        self, name: str | None, minimum: int | None, maximum: int | None
    ) -> tuple[str, GroupPlan]:
        if name is None and len(self.groups) == 1:
            [name] = self.groups
        if name is None or name not in self.groups:
            problem = "Pass group=" if name is None else f"There is no group {name!r}"
            raise ConfigError(f"{problem}. The groups: {', '.join(self.groups)}.")
        old = self.groups[name]
        asked = WorkerGroup(min_workers=minimum, max_workers=maximum)
        low, high = asked.min_workers, asked.max_workers
        if high is None:
            high = max(old.max_workers, low or 0)
        if low is None:
            low = min(old.min_workers, high)
        least = low + sum(it.min_workers for key, it in self.groups.items() if key != name)
        if self._cluster_maximum is not None and least > self._cluster_maximum:
            raise ConfigError(
                f"That makes {least} workers in all groups, above the cluster's "
                f"max_workers={self._cluster_maximum}. Shrink another group first."
            )
        return name, dataclasses.replace(old, min_workers=low, max_workers=high)

    def _shrink(self, name: str, maximum: int, force: bool) -> None:
        listed = self._registry.nodes(*LISTED, group=name)
        if len(listed) > maximum:
            load = self._gcs.load()
            listed.sort(key=lambda it: (LISTED.index(it.state), -load.idle_seconds(it.ray_node_id)))
        for node in listed[: max(0, len(listed) - maximum)]:
            if node.ray_node_id and not force:
                self._gcs.drain(node.ray_node_id, False, _SCALED_DOWN)
                self._registry.drain(node.node_id, Ending(Cause.ASKED_FOR))
            else:
                self._registry.stop(node.node_id, Ending(Cause.ASKED_FOR))
        for node in self._registry.nodes(State.DRAINING, group=name) if force else ():
            self._registry.stop(node.node_id, Ending(Cause.ASKED_FOR))

    def _cancel_unwanted(self, name: str, group: GroupPlan, load: Load) -> None:
        listed = self._registry.nodes(*LISTED, group=name)
        waiting = [node for node in listed if node.state in WAITING]
        floor = max(group.min_workers, load.most_nodes_for_constraints(group.shape))
        short_of_floor = max(0, floor - (len(listed) - len(waiting)))
        surplus = waiting[short_of_floor + load.most_nodes_for_demand(group.shape) :]
        if not surplus:
            self._surplus_since.pop(name, None)
            return
        now = time.monotonic()
        if now - self._surplus_since.setdefault(name, now) >= _SECONDS_WITHOUT_DEMAND:
            for node in surplus:
                self._registry.stop(node.node_id, Ending(Cause.NO_DEMAND))

    def _remove_idle(self, name: str, group: GroupPlan, load: Load) -> None:
        running = self._registry.nodes(State.RUNNING, group=name)
        floor = max(group.min_workers, load.most_nodes_for_constraints(group.shape))
        idle = [it for it in running if load.idle_seconds(it.ray_node_id) > group.idle_timeout]
        for node in idle[: max(0, len(running) - floor)]:
            self.remove_if_idle(node, Cause.IDLE)
