"""Empty tasks that wait in Spark's queue, so that dynamic allocation asks for more executors."""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from ..nodes import TaskShape
from .cancels import Cancels
from .jobs import Job, SparkJobs

# How many tasks are to wait, by their shape. None is the default shape.
Wanted = Mapping[TaskShape | None, int]

_DESCRIPTION = "Ray on Spark: empty tasks, so that Spark adds executors for queued workers"
# The pause after a job has finished or failed, so that free slots are not kept busy with new ones.
_SECONDS_BEFORE_ANOTHER = 3.0
_SECONDS_TO_END_JOBS = 5.0

_log = logging.getLogger("ray_on_spark.server")


@dataclass(frozen=True)
class _Submitted:
    job: Job
    thread: threading.Thread


class Backlog:
    """The jobs of those tasks. It is not thread-safe."""

    def __init__(self, spark: SparkJobs) -> None:
        self._spark = spark
        self._waiting: list[_Submitted] = []
        self._cancels = Cancels(spark)
        self._paused_until: dict[TaskShape | None, float] = {}

    def keep(self, wanted: Wanted) -> None:
        """Submits and cancels jobs until as many tasks wait as are wanted.

        Older jobs stay if they can, because Spark withdraws its requests for executors as soon as
        tasks go.
        """
        lacking, waiting, self._waiting = dict(wanted), self._waiting, []
        for it in waiting:
            if not it.thread.is_alive():
                self._paused_until[it.job.shape] = time.monotonic() + _SECONDS_BEFORE_ANOTHER
            elif it.job.tasks <= lacking.get(it.job.shape, 0):
                lacking[it.job.shape] -= it.job.tasks
                self._waiting.append(it)
            else:
                self._cancels.add(it.job.group_id, it.thread)
        for shape, tasks in lacking.items():
            if tasks and time.monotonic() >= self._paused_until.get(shape, 0):
                self._submit(shape, tasks)
        self._cancels.send()

    def close(self) -> None:
        self.keep({})
        self._cancels.send_until_ended(_SECONDS_TO_END_JOBS)

    def _submit(self, shape: TaskShape | None, tasks: int) -> None:
        group_id = f"ray-on-spark-backlog-{uuid.uuid4().hex[:8]}"
        job = Job(group_id, _DESCRIPTION, lambda _: "", tasks, shape, is_backlog=True)
        thread = threading.Thread(
            target=self._run, args=(job,), name="ray-on-spark backlog", daemon=True
        )
        thread.start()
        self._waiting.append(_Submitted(job, thread))

    def _run(self, job: Job) -> None:
        try:
            self._spark.run(job)
        except Exception:  # it usually ends by being cancelled
            _log.debug("%s did not finish", job.group_id, exc_info=True)
