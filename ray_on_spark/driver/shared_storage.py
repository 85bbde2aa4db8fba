"""Tells the user, before a run of Train or Tune, that executors do not see its folder."""

from __future__ import annotations

import os
import tempfile
import uuid

from ray_on_spark_server.spark.jobs import Job

from ..errors import RayOnSparkError
from ..node.packaging import portable
from ..reporting.events import EventLog
from ..sizing.probe import run_short_job
from ..sizing.spark_conf import manager_of
from .cluster_spec import ClusterSpec

_SECONDS_TO_ASK = 15.0
_MOST_TASKS = 16
_HOSTS_SHOWN = 3


class StorageCheck:
    """Puts a file in a folder, and has a short Spark job look for it from the executors."""

    def __init__(self, spec: ClusterSpec, events: EventLog) -> None:
        self._application = spec.application
        self._platform = spec.platform
        self._events = events
        self._checked: set[str] = set()

    def __call__(self, folder: str) -> None:
        """Only warns: a run that makes no checkpoint needs no shared folder."""
        conf = self._application.conf
        if folder in self._checked or manager_of(conf) == "local":
            return
        self._checked.add(folder)
        try:
            hosts = self._hosts_without(folder)
        except (RayOnSparkError, OSError):
            finding = f"Spark could not check whether its executors see {folder}. If they do not"
        else:
            if not hosts:
                return
            shown = ", ".join(hosts[:_HOSTS_SHOWN]) + (", ..." * (len(hosts) > _HOSTS_SHOWN))
            finding = f"The executors on {shown} do not see this host's {folder}. As a result"
        self._events.record(
            "storage_not_shared",
            f"{finding}, the first checkpoint of Ray Train or Tune will fail. Set "
            f"RunConfig(storage_path=...) to {self._platform.shared_storage(conf)}.",
        )

    def _hosts_without(self, folder: str) -> list[str]:
        jobs = self._application.jobs
        # Spark spreads a stage's tasks over its executors, one each at first.
        tasks = min(_MOST_TASKS, len(jobs.executors() or ()) or 2)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".ray-on-spark-", delete=False) as file:
            pass  # closed first, since a mounted bucket shows a file only then
        try:
            job = Job(
                f"ray-on-spark-storage-{uuid.uuid4().hex[:8]}",
                "Ray on Spark: checking storage_path",
                portable("host", "name_unless_it_sees", os.path.abspath(file.name)),
                tasks,
                is_load=True,
            )
            return sorted(run_short_job(jobs, job, _SECONDS_TO_ASK, lambda _: None).split())
        finally:
            os.unlink(file.name)
