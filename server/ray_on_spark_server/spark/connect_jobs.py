"""`SparkJobs` for a Spark Connect session, in which each job is one tagged action.

A Connect client sees neither slots nor executors and cannot reach the scheduler, so many methods
here do nothing. A session whose JVM is in this process uses `ClassicJobs` instead.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..nodes import TaskShape
from .connect_load import SessionLoad
from .jobs import Job, SparkLoad, advise_on_progress_bar
from .profiles import profile_for

_CLIENTS_BAR = "SPARK_CONNECT_PROGRESS_BAR_ENABLED"  # PySpark's shell sets it


class ConnectJobs:
    def __init__(self, spark: Any) -> None:
        self._spark = spark
        self._session_load = SessionLoad(spark)
        # A client cannot hide one job from its own progress bar, or from the server's.
        if os.environ.get(_CLIENTS_BAR) == "1":
            advise_on_progress_bar(f"set the environment variable {_CLIENTS_BAR}=0")

    def run(self, job: Job) -> str:
        task = job.bound_task()

        def run_task(batches: Iterator[Any]) -> Iterator[Any]:
            import pyarrow

            for _ in batches:
                pass
            yield pyarrow.record_batch([pyarrow.array([task()])], names=["text"])

        self._spark.addTag(job.group_id)  # for this thread only
        one_row_each = self._spark.range(0, job.tasks, 1, job.tasks)
        profile = job.shape and profile_for(self._spark, job.shape, self.conf)
        rows = one_row_each.mapInArrow(run_task, "text string", profile=profile)
        return "".join(dict.fromkeys(row.text for row in rows.collect()))

    def cancel(self, group_id: str) -> None:
        self._spark.interruptTag(group_id)

    def trial(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # a client makes no call into the JVM

    def prepare_for(self, slots_per_executor: int, shapes: Iterable[TaskShape]) -> None:
        """Connect counts no slots, and refuses an unsupported shape only at its first job."""

    def is_stopped(self) -> bool:
        return bool(self._spark.is_stopped)

    def was_stopped_by_user(self) -> bool:
        return True  # a client sees only the stop of its own session

    def conf(self) -> dict[str, str]:
        return dict(self._spark.conf.getAll)

    def driver_addresses(self) -> tuple[str, str]:
        # The address on the route to the Connect server. Connecting a UDP socket sends nothing.
        try:
            family, kind, _, _, server = min(
                socket.getaddrinfo(self._spark.client.host, 1, type=socket.SOCK_DGRAM)
            )
            with socket.socket(family, kind) as route:
                route.connect(server)
                address = route.getsockname()[0]
        except OSError:
            address = socket.gethostname()
        return address, address

    def executors(self) -> None:
        return None

    def load(self) -> None:
        return None

    def session_load(self) -> SparkLoad:
        return self._session_load.load()

    def sharing(self) -> contextlib.AbstractContextManager[None]:
        return self._session_load.watching()

    def keep_extra_cores(self, wanted: Mapping[str, int]) -> None:
        """Spark Connect has no call for this."""

    def can_add_cores(self) -> bool:
        return False

    def task_failure(self, group_id: str, task_id: str) -> None:
        return None

    def executor_loss(self, executor_id: str) -> None:
        return None

    def put_first(self, ranks: Mapping[str, int]) -> frozenset[str]:
        return frozenset(ranks)

    def stage_listener(self) -> None:
        return None

    def release_unused_executors(self, but: Collection[str]) -> None:
        """Spark Connect has no call for this."""

    def set_task_environment(self, variables: Mapping[str, str]) -> None:
        """Spark Connect has no call for this."""

    def set_temporary_conf(self, settings: Mapping[str, str]) -> None:
        """Spark Connect has no call for this."""

    def python_paths(self) -> list[str]:
        return []
