"""Every reach into Spark's JVM, so that an upgrade breaks in one known place."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Collection
from typing import Any

from py4j.protocol import Py4JError
from pyspark.serializers import CPickleSerializer

from .jobs import Executor, SparkHasStopped

_SECONDS_TO_STOP = 3.0
_MOST_ATTEMPTS = 1000


def java_class(context: Any, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), context._jvm)


class Jvm:
    def __init__(self, context: Any) -> None:
        if context._jsc is None:
            raise SparkHasStopped
        self._context = context
        self._scala = context._jsc.sc()
        self._tracker = self._scala.statusTracker()
        self._arrays = context._jvm.java.util.Arrays
        self._default_profile = self._scala.resourceProfileManager().defaultResourceProfile()

    def is_stopped(self) -> bool:
        try:
            return self._context._jsc is None or bool(self._scala.isStopped())
        except (Py4JError, OSError):
            return True

    def was_stopped_by_user(self) -> bool:
        """PySpark forgets its context only once the JVM's `stop` has returned."""
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while self._context._jsc is not None and time.monotonic() < deadline:
            time.sleep(0.1)
        return self._context._jsc is None

    def total_slots(self) -> int:
        return int(self._scala.maxNumConcurrentTasks(self._default_profile))

    def active_stage_ids(self) -> list[int]:
        # As text, because Py4J reads an array with one call per element.
        return list(json.loads(self._arrays.toString(self._tracker.getActiveStageIds())))

    def task_error(self, group_id: str, task_id: int) -> str | None:
        store = self._scala.statusStore()
        for job_id in self._tracker.getJobIdsForGroup(group_id):
            tasks = store.taskList(store.job(job_id).stageIds().head(), 0, _MOST_ATTEMPTS)
            for task in (tasks.apply(index) for index in range(tasks.size())):
                if task.taskId() == task_id and task.errorMessage().isDefined():
                    return str(task.errorMessage().get())
        return None

    def executors(self) -> list[Executor]:
        return [
            Executor(summary.hostPort().rpartition(":")[0], cores)
            for summary in self._executor_summaries()
            if (cores := summary.totalCores())
        ]

    def release_unused_executors(self, keep: int) -> None:
        default = [
            it
            for it in self._executor_summaries()
            if it.id() != "driver" and it.resourceProfileId() == self._default_profile.id()
        ]
        unused = [
            it.id()
            for it in default
            if not (it.activeTasks() or it.rddBlocks() or it.totalShuffleWrite())
        ]
        if chosen := unused[: max(0, len(default) - keep)]:
            # As dynamic allocation itself calls it: the target stays, and a busy one is spared.
            ids = self._context._jvm.PythonUtils.toSeq(chosen)
            self._scala.schedulerBackend().killExecutors(ids, False, False, False)

    def prepare(self, rdd: Any, without: Collection[str]) -> Any:
        """Pickle the RDD's function now, without those variables.

        Executors keep their warm Python workers by environment.
        """
        kept = {name: it for name, it in self._context.environment.items() if name not in without}
        rdd.ctx = object.__new__(type(self._context))
        vars(rdd.ctx).update(vars(self._context), environment=kept)
        _ = rdd._jrdd
        return rdd

    def collect(self, rdd: Any) -> list[Any]:
        # RDD.collect counts the calls in progress in one variable for all threads, so while a
        # node's job ran, the user's jobs would lose their call sites in the Spark UI.
        batches = rdd._jrdd.collect()
        serializer = CPickleSerializer()
        return [item for batch in batches for item in serializer.loads(bytes(batch))]

    def _executor_summaries(self) -> list[Any]:
        summaries = self._scala.statusStore().executorList(True)
        return [summaries.apply(index) for index in range(summaries.size())]


class PlanWatch:
    """Tells whether any plan in the JVM still uses a `mapInArrow` function."""

    def __init__(self, mapped: Any) -> None:
        """`mapped` is the very DataFrame that `mapInArrow` returned."""
        self._java = mapped.sparkSession._jvm.java.lang
        # Spark copies plan nodes freely, but every copy shares this one object.
        function = mapped._jdf.queryExecution().logical().functionExpr().func()
        self._reference = self._java.ref.WeakReference(function)

    def collect_garbage(self) -> None:
        with contextlib.suppress(Py4JError, OSError):
            self._java.System.gc()

    def is_alive(self) -> bool:
        try:
            return self._reference.get() is not None
        except (Py4JError, OSError):
            return False
