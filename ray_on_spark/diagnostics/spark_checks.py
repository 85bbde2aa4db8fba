"""The user's Spark application, and the short jobs that the doctor runs on it."""

from __future__ import annotations

import json
import os
import platform
import socket
from collections.abc import Callable
from typing import Any

import pyspark.cloudpickle

from ray_on_spark_server.nodes import ExecutorName
from ray_on_spark_server.spark.jobs import Job, is_connect

from .. import __version__
from ..config.model import ClusterConfig
from ..config.units import counted
from ..driver.application import Application
from ..node import ports
from ..node.packaging import portable
from ..node.spec import family_of
from ..platforms import detect_platform
from ..sizing.spark_conf import is_on, manager_of
from . import on_hosts
from .report import Finding

_DESCRIPTION = "Ray on Spark: doctor"
_POOL = "spark.scheduler.pool"
_MOST_EXECUTORS_ASKED = 16

pyspark.cloudpickle.register_pickle_by_value(on_hosts)


class SparkChecks:
    """Runs the doctor's Spark jobs, all in one job group so that they can be cancelled."""

    application: Application  # from `open` on

    def __init__(self, session: Any, config: ClusterConfig, run_id: str) -> None:
        self.session = session
        self.is_connect = is_connect(session)
        self.job_group = f"ray-on-spark-doctor-{run_id}"
        self._config = config
        self._pool: str | None = None

    def open(self) -> Finding:
        """Call it in the user's thread, whose scheduler pool the doctor's queries then use."""
        detect_platform(self.session, is_global=False).check_session()
        self.application = Application(self.session, self._config)
        if not self.is_connect:
            self._pool = self.session.sparkContext.getLocalProperty(_POOL)
        conf, executors = self.application.conf, self.application.jobs.executors()
        facts = [f"Spark {self.session.version}", manager_of(conf)]
        facts.append("over Connect" if executors is None else counted(len(executors), "executor"))
        if conf.get("spark.submit.deployMode") == "cluster":
            facts.append("cluster mode")
        if is_on(conf, "spark.dynamicAllocation.enabled"):
            facts.append("dynamic allocation")
        if conf.get("spark.scheduler.mode", "").upper() == "FAIR":
            facts.append(f"FAIR scheduler (pool {self._pool or 'default'})")
        if runtime := os.environ.get("DATABRICKS_RUNTIME_VERSION"):
            facts.append(f"Databricks {runtime}")
        system = f"{platform.system()} {platform.machine()}"
        return Finding("ok", f"ray-on-spark {__version__} on {system}\n{', '.join(facts)}")

    def use_job_group(self) -> None:
        """Puts this thread's jobs in the user's scheduler pool, and in the doctor's job group."""
        if self.is_connect:
            self.session.addTag(self.job_group)
            return
        context = self.session.sparkContext
        context.setJobGroup(self.job_group, _DESCRIPTION, interruptOnCancel=True)
        if self._pool:
            context.setLocalProperty(_POOL, self._pool)

    def cancel(self) -> None:
        self.application.jobs.cancel(self.job_group)
        if self.active_jobs([self.job_group]):  # Spark warns of a cancel that finds no job
            self.session.sparkContext.cancelJobGroup(self.job_group)

    def active_jobs(self, groups: list[str]) -> list[int]:
        """The running jobs of these job groups. Spark Connect cannot list any."""
        if self.is_connect:
            return []
        tracker = self.session.sparkContext.statusTracker()
        theirs = {job for group in groups for job in tracker.getJobIdsForGroup(group)}
        return sorted(theirs & set(tracker.getActiveJobsIds()))

    def run(
        self, task: Callable[[Any], str], tasks: int, executor: ExecutorName | None = None
    ) -> str:
        job = Job(self.job_group, _DESCRIPTION, task, tasks, executor=executor, is_load=True)
        return self.application.jobs.run(job)

    def ask_executors(
        self, question: Callable[[Any], str], executor: ExecutorName | None = None
    ) -> list[dict[str, Any]]:
        """Runs `question` on the executors, and returns the distinct JSON objects that it gave."""
        # Spark deals a stage's tasks out to its executors in turn.
        count = min(_MOST_EXECUTORS_ASKED, len(self.application.jobs.executors() or ()))
        text = self.run(lambda facts: question(facts) + "\n", count or 1, executor)
        return [json.loads(line) for line in text.splitlines()]

    def check_executors_reach_driver(self) -> Finding:
        head_host, bind_host = self.application.head_host, self.application.bind_host
        with socket.socket(family_of(bind_host)) as listener:
            try:
                ports.bind(listener, bind_host, ports.share(self._config.port_range, "nodes"))
            except OSError as error:
                fix = "Pass head_host= with an address of this machine that executors can reach."
                return Finding("failed", f"Cannot listen on {bind_host}: {error}.", fix)
            listener.listen()
            address = head_host, listener.getsockname()[1]
            answers = self.ask_executors(portable("host", "describe", address))
        if problems := [it["unreachable"] for it in answers if it["unreachable"]]:
            return Finding("failed", "\n".join(dict.fromkeys(problems)))
        hosts = counted(len({it["host"] for it in answers}), "host")
        return Finding("ok", f"Executors on {hosts} reached a port of {head_host}.")
