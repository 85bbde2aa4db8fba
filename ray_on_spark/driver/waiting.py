"""Waits for workers, showing progress, and says what holds them up."""

from __future__ import annotations

import logging
import time
from collections import Counter
from dataclasses import dataclass

from ray_on_spark_server.nodes import Cause, State

from ..config.model import ClusterConfig
from ..config.units import counted
from ..console.progress import Progress
from ..errors import ClusterClosedError, StartupError, WorkerTimeoutError
from ..sizing.plan import ClusterPlan
from .operations import Operations

_SECONDS_FOR_A_RESIZE = 5.0
_SECONDS_FOR_DRAINS = 1.0

_log = logging.getLogger("ray_on_spark")


@dataclass(frozen=True)
class Waiter:
    """Waits for one cluster's workers, during its start and for `wait_for_workers`."""

    name: str
    config: ClusterConfig
    plan: ClusterPlan
    operations: Operations

    def wait_for_minimum(self, began: float, settle_for_fewer: bool, progress: Progress) -> int:
        """Returns how many workers are running.

        With `settle_for_fewer`, one worker is enough, each new worker restarts the timeout, and
        workers for which Spark has no slots are not waited for.
        """
        timeout = self.config.startup_timeout
        wanted = sum(group.min_workers for group in self.plan.groups.values())
        running, deadline, of_wanted = 0, began + timeout, counted(wanted, "worker")
        while running < wanted:
            before, running = running, self._next_count(running, deadline)
            if running < wanted:
                progress.update(f"Starting Ray cluster {self.name}: {running} of {of_wanted}")
            self._raise_any_failure()
            if settle_for_fewer and running > before:
                deadline = time.monotonic() + timeout
            is_full = settle_for_fewer and running and self._spark_is_full()
            if running < wanted and (is_full or time.monotonic() >= deadline):
                waited = round(time.monotonic() - began) if is_full else timeout
                problem = self._shortfall(running, wanted, waited)
                if not (settle_for_fewer and running):
                    raise StartupError(
                        f"{problem}\nLower the minimum, give Spark more executors, or raise "
                        "startup_timeout."
                    )
                _log.warning("%s\nThe others join when Spark has room.", problem)
                break
        return running

    def wait_for_workers(self, wanted: int, timeout: float | None, group: str | None) -> None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        lifetime = self.operations.lifetime
        lifetime.require_open()
        self._wait_for_scale_down()
        if (running := self._count(group)) >= wanted:
            return
        with Progress(self.config.progress) as progress:
            while running < wanted:
                if timeout is not None and time.monotonic() >= deadline:
                    raise WorkerTimeoutError(self._shortfall(running, wanted, timeout))
                progress.update(
                    f"Ray cluster {self.name}: {running} of {counted(wanted, 'worker')}"
                )
                running = self._next_count(running, deadline, group)
                lifetime.require_open()
        progress.say(f"Ray cluster {self.name} has {counted(running, 'worker')}.")

    def _wait_for_scale_down(self) -> None:
        """Workers that an earlier `scale` removes must not be counted, or get later work."""
        registry = self.operations.registry
        registry.wait_for(lambda: not registry.snapshot().resizes, _SECONDS_FOR_A_RESIZE)
        deadline = time.monotonic() + _SECONDS_FOR_DRAINS
        while any(it.drain_request for it in registry.nodes(State.DRAINING)):
            if time.monotonic() > deadline:
                return
            self.operations.threads.ray_reader.wake()
            time.sleep(0.02)

    def _count(self, group: str | None) -> int:
        return len(self.operations.registry.nodes(State.RUNNING, group=group))

    def _next_count(self, known: int, deadline: float, group: str | None = None) -> int:
        """The number of running workers, once it differs from `known` or after half a second."""
        timeout = max(0.0, min(0.5, deadline - time.monotonic()))
        self.operations.registry.wait_for(lambda: self._count(group) != known, timeout)
        return self._count(group)

    def _spark_is_full(self) -> bool:
        """Whether every worker is up that Spark's executors can hold."""
        return not self.operations.registry.nodes(State.STARTING) and all(
            group.room is not None and self._count(name) >= min(group.room, group.min_workers)
            for name, group in self.plan.groups.items()
        )

    def _raise_any_failure(self) -> None:
        try:
            self.operations.lifetime.require_open()
        except ClusterClosedError as error:
            raise StartupError(str(error)) from None
        for node in self.operations.registry.history():
            if node.ending and node.ending.cause is Cause.LAUNCH_FAILED:
                raise StartupError(node.describe_failure())

    def _shortfall(self, running: int, wanted: int, timeout: float) -> str:
        """Says how many workers are missing, and what holds them up."""
        lines = [f"{running} of {wanted} Ray workers were running after {timeout:g} s."]
        self.operations.catch_up()
        status = self.operations.status()
        others = Counter((it.state, it.reason) for it in status.nodes if it.state != "running")
        lines += [f"{n} {state}{f': {why}' if why else ''}." for (state, why), n in others.items()]
        if not others:
            lines.append("No more are on their way: cluster.scale(n) asks for them.")
        if failures := [it for it in self.operations.registry.history() if it.failed]:
            lines.append(failures[-1].describe_failure())
        return "\n".join(lines)
