"""Starts a cluster and waits for its workers, showing progress."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections import Counter
from collections.abc import Callable

from ray_on_spark_server.nodes import Cause, State

from ..errors import ClusterClosedError, StartupError, WorkerTimeoutError
from ..progress import Progress
from ..sizing.plan import ClusterPlan
from ..units import counted
from .failures import describe_failure
from .runtime import Runtime

# On a host with no core to spare, the dashboard and client server begin this long after the start.
_SERVICES_WAIT_AT_MOST = 8.0

_log = logging.getLogger("ray_on_spark")


def start(runtime: Runtime, vet: Callable[[ClusterPlan], None], settle_for_fewer: bool) -> None:
    """With `settle_for_fewer`, the timeout restarts at each new worker, one is enough, and there
    is no wait for those that Spark has no room for.
    """
    began, timeout = time.monotonic(), runtime.config.startup_timeout
    with Progress(runtime.config.progress) as progress:
        plan = runtime.application.plan(runtime.is_global, progress.update)
        vet(plan)
        plan = dataclasses.replace(plan, warnings=tuple(map(runtime.reword, plan.warnings)))
        for warning in plan.warnings:
            _log.warning("%s", warning)
        progress.update(f"Starting Ray cluster {runtime.name}")
        runtime.start(plan, began + timeout)
        wanted = sum(group.min_workers for group in plan.groups.values())
        running, deadline = 0, began + timeout
        while running < wanted:
            before, running = running, _next_count(runtime, running, deadline)
            progress.update(f"Starting Ray cluster {runtime.name}: {running} of {wanted} workers")
            _raise_any_failure(runtime)
            if settle_for_fewer and running > before:
                deadline = time.monotonic() + timeout
            is_full = settle_for_fewer and running and _spark_is_full(runtime)
            if running < wanted and (is_full or time.monotonic() >= deadline):
                waited = round(time.monotonic() - began) if is_full else timeout
                problem = _shortfall(runtime, running, wanted, waited)
                if not (settle_for_fewer and running):
                    raise StartupError(
                        f"{problem}\nLower the minimum, give Spark more executors, or raise "
                        "startup_timeout."
                    )
                _log.warning("%s\nThe others join when Spark has room.", runtime.reword(problem))
                break
        runtime.head.start_services(within=_SERVICES_WAIT_AT_MOST)
        runtime.watcher.started_up = True
        if runtime.config.head_node_options.get("dashboard_port") and runtime.dashboard_link:
            runtime.wait_for_services()  # who names the port will call it without asking us
    dashboard = f" Dashboard: {runtime.dashboard_link}" if runtime.dashboard_link else ""
    progress.say(
        f"Ray cluster {runtime.name} is up with {counted(running, 'worker')} after "
        f"{time.monotonic() - began:.1f} s.{dashboard}"
    )


def wait_for_workers(
    runtime: Runtime, wanted: int, timeout: float | None, group: str | None
) -> None:
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    running = len(runtime.registry.nodes(State.RUNNING, group=group))
    runtime.require_open()
    if running >= wanted:
        return
    with Progress(runtime.config.progress) as progress:
        while running < wanted:
            if timeout is not None and time.monotonic() >= deadline:
                raise WorkerTimeoutError(_shortfall(runtime, running, wanted, timeout))
            progress.update(f"Ray cluster {runtime.name}: {running} of {wanted} workers")
            running = _next_count(runtime, running, deadline, group)
            runtime.require_open()
    progress.say(f"Ray cluster {runtime.name} has {counted(running, 'worker')}.")


def _next_count(runtime: Runtime, known: int, deadline: float, group: str | None = None) -> int:
    """The number of running workers, as soon as it changes and within half a second anyway."""

    def count() -> int:
        return len(runtime.registry.nodes(State.RUNNING, group=group))

    patience = max(0.0, min(0.5, deadline - time.monotonic()))
    runtime.registry.wait_for(lambda: count() != known, patience)
    return count()


def _spark_is_full(runtime: Runtime) -> bool:
    """Whether every worker is up that Spark's executors can hold."""
    return not runtime.registry.nodes(State.STARTING) and all(
        group.room is not None
        and len(runtime.registry.nodes(State.RUNNING, group=name))
        >= min(group.room, group.min_workers)
        for name, group in runtime.plan.groups.items()
    )


def _raise_any_failure(runtime: Runtime) -> None:
    try:
        runtime.require_open()
    except ClusterClosedError as error:
        raise StartupError(str(error)) from None
    for node in runtime.registry.history():
        if node.ending and node.ending.cause is Cause.LAUNCH_FAILED:
            raise StartupError(describe_failure(node))


def _shortfall(runtime: Runtime, running: int, wanted: int, timeout: float) -> str:
    lines = [f"{running} of {wanted} Ray workers were running after {timeout:g} s."]
    status = runtime.status()
    others = Counter((it.state, it.reason) for it in status.nodes if it.state != "running")
    lines += [f"{n} {state}{f': {why}' if why else ''}." for (state, why), n in others.items()]
    if not others:
        lines.append("No more are on their way: cluster.scale(n) asks for them.")
    failures = [it for it in runtime.registry.history() if it.ending and it.ending.failed]
    if failures:
        lines.append(describe_failure(failures[-1]))
    return "\n".join(lines)
