"""`doctor`: the steps, their order, and what each depends on."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
from typing import Any

from ..api import active_cluster
from ..config.model import ClusterConfig
from ..config.sources import load_config
from ..console.progress import Progress, has_terminal
from ..driver import ray_compat
from ..driver.application import session_or_active
from ..errors import StartupError, with_short_tracebacks
from .checks import (
    Versions,
    check_fallbacks,
    check_map_in_ray,
    check_parking,
    check_round_trip,
    collected_warnings,
)
from .leftovers import Leftovers
from .ports import check_ports
from .redaction import Redactor
from .report import DoctorReport, Finding
from .spark_checks import SparkChecks
from .steps import Step, Steps, in_new_thread, in_this_thread
from .trial_cluster import TrialCluster

_DEFAULTS = {"startup_timeout": 120}
# A start that times out explains why and rolls back, so its step gets this much more time.
_SECONDS_TO_EXPLAIN = 60.0
_SECONDS_TO_CLOSE = 120.0
_SECONDS_TO_CANCEL = 10.0
_EVENTS_SHOWN = 20


@with_short_tracebacks
def doctor(
    spark: Any = None, *, config: str | os.PathLike[str] | None = None, **settings: Any
) -> DoctorReport:
    """Test whether this package works on your Spark, and report what to change.

    The doctor starts a cluster of one small worker, tries each thing that the package relies on,
    and closes the cluster. This takes a minute or two, and fills all of Spark's slots for some
    seconds of that time. The report contains no secrets.

    Args:
        spark: A classic or Spark Connect session. Default: the active session.
        config: A YAML file of settings, as for `start_cluster`.
        **settings: The settings of `start_cluster`. Here, `startup_timeout` limits each check, and
            is 2 minutes by default.

    Raises:
        ConfigError: A setting is unknown or wrong, or there is no Spark session.
        StartupError: This process already has a cluster, or is connected to Ray.
    """
    wanted = load_config(settings, config, _DEFAULTS)
    if running := active_cluster():
        raise StartupError(
            f"The doctor starts a cluster of its own, and this process already has {running.name}. "
            "Call active_cluster().close() first."
        )
    if ray_compat.is_connected():
        raise StartupError(
            "The doctor starts a cluster of its own, and this process is connected to Ray. "
            "Call ray.shutdown() first."
        )
    session = session_or_active(spark)
    with Progress(wanted.progress) as progress, collected_warnings() as warnings:
        # Without a terminal, `update` skips lines, so the last line could name the wrong step.
        show = progress.update if has_terminal() else progress.say
        steps = Steps(lambda name: show(f"Checking: {name}"))
        return _DoctorRun(session, wanted, steps).report(warnings)


class _DoctorRun:
    """One run of the doctor. It closes its cluster however the run ends."""

    def __init__(self, session: Any, config: ClusterConfig, steps: Steps) -> None:
        run_id = secrets.token_hex(4)
        self._steps = steps
        self._seconds = config.startup_timeout
        self._redactor = Redactor()
        self._redactor.add(config.node_variables().values())
        self._spark = SparkChecks(session, config, run_id)
        self._trial = TrialCluster(session, config, run_id, self._redactor)
        self._threads: list[threading.Thread] = []
        self._leftovers: Leftovers | None = None

    def report(self, warnings: list[str]) -> DoctorReport:
        steps, trial, redact = self._steps, self._trial, self._redactor
        try:
            self._try_everything()
        except BaseException:
            self._close()
            raise
        steps.run("nothing left behind", self._close_and_check, ["versions", "plan"])
        # The trial cluster's plan is not the user's, whose warnings have a check of their own.
        steps.run("fallbacks", lambda: check_fallbacks(warnings, ignored=trial.plan_warnings))
        redact.add_this_process()
        events = trial.cluster.events()[-_EVENTS_SHOWN:] if trial.is_started else []
        return DoctorReport(steps.checks(redact), tuple(redact(str(it)) for it in events))

    def _try_everything(self) -> None:
        spark, trial, versions = self._spark, self._trial, Versions()

        def in_users_thread(name: str, step: Step, *needs: str) -> None:
            """Databricks keeps a notebook's context in the thread that runs the cell."""
            seconds = self._seconds + _SECONDS_TO_EXPLAIN
            self._steps.run(name, lambda: in_this_thread(step, seconds), needs)

        def in_own_thread(name: str, step: Step, *needs: str) -> None:
            self._steps.run(name, lambda: self._in_own_thread(step), needs)

        def missing_library() -> str | None:
            return versions.missing_data_library()

        in_users_thread("Spark", self._open_spark)
        in_own_thread("versions", lambda: versions.check(spark), "Spark")
        in_own_thread("executor to driver", spark.check_executors_reach_driver, "Spark")
        in_users_thread(
            "plan", lambda: trial.check_plan(spark.is_connect), "versions", "executor to driver"
        )
        in_users_thread("start", self._start, "plan")
        in_own_thread("ray.init", trial.connect, "start")
        in_own_thread("driver to worker", trial.check_driver_reaches_worker, "ray.init")
        in_own_thread("Ray task", trial.check_task, "driver to worker")
        in_own_thread("parking and return", lambda: check_parking(spark, trial), "Ray task")
        in_own_thread(
            "to_ray and to_spark",
            lambda: check_round_trip(spark.session, missing_library()),
            "Ray task",
        )
        in_own_thread(
            "map_in_ray", lambda: check_map_in_ray(spark.session, missing_library()), "Ray task"
        )
        in_own_thread("closed doors", lambda: check_ports(trial), "ray.init")

    def _open_spark(self) -> Finding:
        finding = self._spark.open()
        self._redactor.add_by_name(self._spark.application.conf)
        return finding

    def _start(self) -> Finding:
        self._leftovers = Leftovers(self._spark, self._trial)
        return self._trial.start()

    def _close_and_check(self) -> Finding:
        self._close()
        assert self._leftovers
        return self._in_own_thread(self._leftovers.check)

    def _close(self) -> None:
        """Closes twice: the first close ends steps that timed out, which may have connected Ray."""
        in_this_thread(self._trial.close, _SECONDS_TO_CLOSE)
        deadline = time.monotonic() + _SECONDS_TO_CANCEL
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        in_this_thread(self._trial.close, _SECONDS_TO_CLOSE)

    def _in_own_thread(self, step: Step) -> Finding:
        def run() -> Finding:
            self._threads.append(threading.current_thread())
            self._spark.use_job_group()
            return step()

        earlier = len(self._threads)
        try:
            return in_new_thread(run, self._seconds)
        except BaseException:
            for thread in self._threads[earlier:]:
                self._cancel_jobs_of(thread)
            raise

    def _cancel_jobs_of(self, thread: threading.Thread) -> None:
        """Repeats the cancel, since Spark ignores one that comes before its job."""
        deadline = time.monotonic() + _SECONDS_TO_CANCEL
        while thread.is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(Exception):  # Spark itself may be what does not answer
                in_new_thread(self._spark.cancel, _SECONDS_TO_CANCEL)
            thread.join(0.25)
