"""Repeats the cancel of each job until the job's thread has ended.

Spark, as of 4.3, ignores a cancel that arrives before the job is submitted. Its
`cancelJobGroupAndFutureJobs` is no help, because a worker's later jobs use the same job group.
"""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass

from .jobs import SparkJobs

SECONDS_BETWEEN_CANCELS = 0.25
# A cancelled job's thread makes dozens of calls to the JVM as PySpark converts its error. Hundreds
# of such threads at once would keep the job server from answering for ten seconds.
_CANCELS_AT_ONCE = 8
_SECONDS_FOR_THOSE_TO_END = 0.5

_log = logging.getLogger("ray_on_spark.server")


@dataclass
class _Unwanted:
    thread: threading.Thread
    due: float = 0.0


class Cancels:
    """The jobs that are being cancelled. It is true while any is left, and not thread-safe."""

    def __init__(self, spark: SparkJobs) -> None:
        self._spark = spark
        self._jobs: dict[str, _Unwanted] = {}  # by job group

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, group: str, thread: threading.Thread) -> None:
        """`thread` runs the group's job. Nothing is sent before `send`."""
        self._jobs[group] = _Unwanted(thread)

    def withdraw(self, group: str) -> None:
        self._jobs.pop(group, None)

    def send(self) -> None:
        """Sends the cancels that are due."""
        self._jobs = {group: it for group, it in self._jobs.items() if it.thread.is_alive()}
        due = [(group, it) for group, it in self._jobs.items() if time.monotonic() >= it.due]
        for place, (group, job) in enumerate(due):
            if place and place % _CANCELS_AT_ONCE == 0:
                deadline = time.monotonic() + _SECONDS_FOR_THOSE_TO_END
                for _, earlier in due[place - _CANCELS_AT_ONCE : place]:
                    earlier.thread.join(max(0, deadline - time.monotonic()))
            try:
                self._spark.cancel(group)
            except Exception:
                _log.debug("Could not cancel %s", group, exc_info=True)
            job.due = time.monotonic() + SECONDS_BETWEEN_CANCELS

    def send_until_ended(self, seconds: float) -> None:
        """Returns when every job has ended, or after so many seconds."""
        deadline = time.monotonic() + seconds
        self.send()
        while self._jobs and time.monotonic() < deadline:
            next(iter(self._jobs.values())).thread.join(SECONDS_BETWEEN_CANCELS)
            self.send()
