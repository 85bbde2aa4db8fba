"""The application's executors, stages and jobs, as only its JVM knows them."""

from __future__ import annotations

import contextlib
import functools
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import RDD
from pyspark.serializers import CPickleSerializer, UTF8Deserializer

from ..jobs import Executor, SparkHasStopped
from ..nodes import ExecutorName
from .gateway import java_class, pin_our_threads

_SECONDS_TO_STOP = 3.0
_MOST_ATTEMPTS = 1000
_MILLISECONDS_IN_A_YEAR = 365 * 86_400_000


class Jvm:
    def __init__(self, context: Any) -> None:
        if context._jsc is None:
            raise SparkHasStopped
        pin_our_threads(context)
        self._context = context
        self._scala = context._jsc.sc()
        self._tracker = self._scala.statusTracker()
        self._arrays = context._jvm.java.util.Arrays
        self._scheduler = self._scala.taskScheduler()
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

    def change_settings(self, remove: Collection[str], add: Mapping[str, str]) -> None:
        """In the scheduler's own copy, which it reads again for each new executor."""
        if (remove or add) and not self.is_stopped():
            conf = self._scala.conf()
            for key in remove:
                conf.remove(key)
            for key, value in add.items():
                conf.set(key, value)

    def total_slots(self) -> int:
        return int(self._scala.maxNumConcurrentTasks(self._default_profile))

    def executor_ids(self) -> frozenset[str] | None:
        if self._decommissioned is None:
            return None
        return frozenset(self._scala.getExecutorIds().mkString(" ").split())

    def leaving_executors(self) -> frozenset[str]:
        ids = self._decommissioned
        return frozenset(ids.mkString(" ").split() if ids is not None else ())

    def active_stage_ids(self) -> list[int]:
        # As text, because Py4J reads an array with one call per element.
        return list(json.loads(self._arrays.toString(self._tracker.getActiveStageIds())))

    def running_and_waiting(self, stage: Any) -> tuple[int, int] | None:
        """Of a `SparkStageInfo`, whose own counts can be ten seconds old. None before it queues."""
        try:
            if (tasks := self._task_set(stage.stageId, stage.currentAttemptId)) is None:
                return None
            # In this order, a task that ends meanwhile is not taken for one that waits.
            running, done, count = tasks.runningTasks(), tasks.tasksSuccessful(), tasks.numTasks()
        except Py4JError:  # a vendor's scheduler
            running, done, count = stage.numActiveTasks, stage.numCompletedTasks, stage.numTasks
        return running, max(0, count - done - running)

    def job_group(self, stage_id: int) -> str | None:
        """None before its tasks queue."""
        tasks = self._task_set(stage_id, 0)
        return tasks and tasks.taskSet().properties().getProperty("spark.jobGroup.id")

    def put_first(self, stage_id: int, rank: int) -> None:
        """Spark's queue goes by job number, so a later job would wait out a whole long stage.

        Its tasks also wait for the executor that they prefer, until executors come or go.
        """
        if tasks := self._task_set(stage_id, 0):
            getattr(tasks, "priority_$eq")(rank)
            if tasks.myLocalityLevels()[0].toString() == "PROCESS_LOCAL":
                tasks.localityWaits()[0] = _MILLISECONDS_IN_A_YEAR

    def rank_stages(self, rank_of: Callable[[str | None], int | None]) -> set[str | None]:
        """By job group, the lowest first. Returns the groups whose tasks wait for a slot."""
        waiting = set()
        for stage_id in self.active_stage_ids():
            stage = self._context.statusTracker().getStageInfo(stage_id)
            if not (tasks := stage and self._task_set(stage_id, stage.currentAttemptId)):
                continue
            group = tasks.taskSet().properties().getProperty("spark.jobGroup.id")
            if (rank := rank_of(group)) is not None:
                getattr(tasks, "priority_$eq")(rank)
                if tasks.runningTasks() + tasks.tasksSuccessful() < tasks.numTasks():
                    waiting.add(group)
        return waiting

    @contextlib.contextmanager
    def held_back(self, stage_id: int) -> Iterator[None]:
        """Meanwhile its tasks take no free slot, but for those whose input is cached there."""
        stage = self._context.statusTracker().getStageInfo(stage_id)
        tasks = stage and self._task_set(stage_id, stage.currentAttemptId)
        levels = tasks.myLocalityLevels() if tasks else []
        before = list(levels)
        nearest = java_class(
            self._context, "org.apache.spark.scheduler.TaskLocality"
        ).PROCESS_LOCAL()
        try:
            for place in range(len(before)):
                levels[place] = nearest
            yield
        finally:
            with contextlib.suppress(Py4JError, OSError):  # Spark has stopped
                for place, level in enumerate(before):
                    levels[place] = level
                self._scala.schedulerBackend().reviveOffers()

    def running_tasks(self, group_id: str) -> list[int]:
        """The ids of their attempts."""
        stages = (it for it in self.active_stage_ids() if self.job_group(it) == group_id)
        sets = (tasks.runningTasksSet() for it in stages if (tasks := self._task_set(it, 0)))
        return [int(it) for running in sets for it in running.mkString(" ").split()]

    def requeue_task(self, attempt_id: int, reason: str) -> None:
        """Spark runs a killed task again, and counts no failure."""
        self._scala.killTaskAttempt(attempt_id, True, reason)

    def partitions_on(self, executor: ExecutorName, count: int) -> Any:
        """An RDD of one text each. Spark only prefers that executor for them."""
        place = self._to_seq(["executor_{}_{}".format(*executor)])
        located = self._to_seq([self._pair("", place)] * count)
        rdd = self._scala.makeRDD(located, self._any_class).toJavaRDD()
        return RDD(rdd, self._context, UTF8Deserializer())

    def why_executor_went(self, executor_id: str) -> str | None:
        summary = self._scala.statusStore().executorSummary(executor_id)
        if summary.isActive():
            return None
        return str(summary.removeReason().get()) if summary.removeReason().isDefined() else ""

    def task_error(self, group_id: str, task_id: int) -> str | None:
        store = self._scala.statusStore()
        for job_id in self._tracker.getJobIdsForGroup(group_id):
            tasks = store.taskList(store.job(job_id).stageIds().head(), 0, _MOST_ATTEMPTS)
            for task in (tasks.apply(index) for index in range(tasks.size())):
                if task.taskId() == task_id and task.errorMessage().isDefined():
                    return str(task.errorMessage().get())
        return None

    def executors(self) -> list[Executor]:
        default = self._default_profile.id()
        return [
            Executor(
                it.hostPort().rpartition(":")[0], cores, it.id(), it.resourceProfileId() == default
            )
            for it in self._executor_summaries()
            if (cores := it.totalCores())
        ]

    def release_unused_executors(self, keep: int, but: Collection[str]) -> None:
        default = [
            it
            for it in self._executor_summaries()
            if it.id() != "driver" and it.resourceProfileId() == self._default_profile.id()
        ]
        unused = [
            it.id()
            for it in default
            if not (it.id() in but or it.activeTasks() or it.rddBlocks() or it.totalShuffleWrite())
        ]
        if chosen := unused[: max(0, len(default) - keep)]:
            # As dynamic allocation itself calls it: the target stays, and a busy one is spared.
            self._scala.schedulerBackend().killExecutors(self._to_seq(chosen), False, False, False)

    def prepare(self, rdd: Any, without: Collection[str]) -> Any:
        """Pickle the RDD's function now, without those variables.

        Executors keep their warm Python workers by environment.
        """
        kept = {name: it for name, it in self._context.environment.items() if name not in without}
        rdd.ctx = object.__new__(type(self._context))
        vars(rdd.ctx).update(vars(self._context), environment=kept)
        _ = rdd._jrdd
        return rdd

    def submit(self, rdd: Any) -> SubmittedJob:
        # RDD.collect counts the calls in progress in one variable for all threads, so while a
        # node's job ran, the user's jobs would lose their call sites in the Spark UI.
        return SubmittedJob(self._scala, rdd._jrdd.collectAsync())

    @functools.cached_property
    def _decommissioned(self) -> Any:
        """A live view of their ids. None in local mode, and under a backend that has none."""
        with contextlib.suppress(Py4JError):
            return self._scala.schedulerBackend().executorsPendingDecommission().keySet()
        return None

    @functools.cached_property
    def _to_seq(self) -> Any:
        return self._context._jvm.PythonUtils.toSeq

    @functools.cached_property
    def _pair(self) -> Any:
        return java_class(self._context, "scala.Tuple2")

    @functools.cached_property
    def _any_class(self) -> Any:
        return java_class(self._context, "scala.reflect.ClassTag").AnyRef()

    def _task_set(self, stage_id: int, attempt: int) -> Any:
        found = self._scheduler.taskSetManagerForAttempt(stage_id, attempt)
        return found.get() if found.isDefined() else None

    def _executor_summaries(self) -> list[Any]:
        summaries = self._scala.statusStore().executorList(True)
        return [summaries.apply(index) for index in range(summaries.size())]


class SubmittedJob:
    def __init__(self, scala_context: Any, future: Any) -> None:
        self._scala = scala_context
        self._future = future
        self.job_id: int = future.jobIds()[0]

    def is_done(self) -> bool:
        return bool(self._future.isDone())

    def cancel(self) -> None:
        """Safe to repeat. Spark would warn of each cancel of a job group that has no job."""
        self._scala.cancelJob(self.job_id, "by Ray on Spark")

    def result(self) -> list[Any]:
        try:
            batches = self._future.get()
        except Py4JJavaError as error:  # the future wraps what Spark said
            cause = error.java_exception.getCause()
            raise (Py4JJavaError("Spark's job failed.\n", cause) if cause else error) from None
        serializer = CPickleSerializer()
        return [item for batch in batches for item in serializer.loads(bytes(batch))]
