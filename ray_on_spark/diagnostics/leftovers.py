"""Looks for what the doctor's cluster has left behind, once it has closed."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import time
from typing import Any

from ray_on_spark_server.nodes import ExecutorName

from ..sizing.spark_conf import manager_of
from . import on_hosts
from .report import Finding
from .spark_checks import SparkChecks
from .trial_cluster import TrialCluster

_TRIES = 3  # Spark may run a task elsewhere than it was asked to
_SECONDS_FOR_JOBS_TO_END = 10.0  # Spark's list of jobs lags behind its scheduler


class Leftovers:
    def __init__(self, spark: SparkChecks, trial: TrialCluster) -> None:
        """Create this before the cluster starts, since it records the variables from before."""
        self._spark = spark
        self._trial = trial
        self._variables = dict(os.environ)
        self._tasks_variables = self._variables_for_tasks()

    def check(self) -> Finding:
        trial = self._trial
        question = functools.partial(on_hosts.remains, trial.run_id, sorted(trial.folders))
        left = [f"Spark's job {it}" for it in self._spark_jobs()]
        left += [f"On the driver: {it}" for it in json.loads(question())["left"]]
        changed = [it for it in trial.variables if os.environ.get(it) != self._variables.get(it)]
        left += [f"In this process: the variable {it}" for it in sorted(changed)]
        given = self._variables_for_tasks().items() - self._tasks_variables.items()
        left += [f"In Spark's Python tasks: the variable {name}" for name, _ in sorted(given)]
        answers = self._ask_executors(question)
        left += [f"On {host}: {it}" for host, found in answers.items() for it in found]
        if left:
            return Finding("failed", "\n".join(left), "Remove these, and report it as a bug.")
        # After a failed start no folder is known, and Spark Connect cannot list jobs.
        things = ["process", *["folder"] * bool(trial.folders)]
        things += ["Spark job"] * (not self._spark.is_connect)
        hosts = ", ".join(sorted(answers))
        detail = f"No {', '.join(things)} or variable, on the driver or the executors ({hosts})."
        if missed := trial.worker_hosts.keys() - answers.keys():
            unseen = f"Spark ran no task on the worker's host, {', '.join(missed)}, to look there."
            return Finding("warning", f"{detail}\n{unseen}")
        return Finding("ok", detail)

    def _spark_jobs(self) -> list[int]:
        groups = [self._spark.job_group, *self._trial.job_groups]
        deadline = time.monotonic() + _SECONDS_FOR_JOBS_TO_END
        while (jobs := self._spark.active_jobs(groups)) and time.monotonic() < deadline:
            time.sleep(0.2)
        return jobs

    def _ask_executors(self, question: Any) -> dict[str, list[str]]:
        """The answers by host. It tries to reach each host that had a worker."""
        answers = {it["host"]: it["left"] for it in self._spark.ask_executors(question)}
        for name, address in self._trial.worker_hosts.items():
            for _ in range(_TRIES):
                if name in answers:
                    break
                with contextlib.suppress(Exception):  # the host is then reported as not looked at
                    found = self._spark.ask_executors(question, self._executor_on(name, address))
                    answers |= {it["host"]: it["left"] for it in found}
        return answers

    def _executor_on(self, name: str, address: str) -> ExecutorName | None:
        application = self._spark.application
        if manager_of(application.conf) != "local":
            for it in application.jobs.executors() or ():
                is_there = it.host == address or it.host.split(".")[0] == name.split(".")[0]
                if is_there and it.executor_id:
                    return it.host, it.executor_id
        return None

    def _variables_for_tasks(self) -> dict[str, str]:
        if self._spark.is_connect:
            return {}
        return dict(self._spark.session.sparkContext.environment)
