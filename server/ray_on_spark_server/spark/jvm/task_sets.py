"""Reads and reorders the task sets in Spark's scheduler, of which each stage has one."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

from .availability import JvmCalls
from .catalog import FIRST_POOL, LOCALITY, RANKING, STAGE_LIST, STATUS, TASK_COUNTS
from .gateway import java_class

_MILLISECONDS_IN_A_YEAR = 365 * 86_400_000
_MORE_TASKS_THAN_SLOTS = 1_000_000


class TaskCounts(NamedTuple):
    running: int
    waiting: int
    is_waiting_barrier: bool  # its tasks can start only all at once


class TaskSets:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._calls = calls = JvmCalls(context)
        self._scala, self._has, self._attempt = calls.scala, calls.has, calls.attempt

    def can_rank(self) -> bool:
        return self._has(RANKING)

    def active_stage_ids(self) -> list[int]:
        if self._has(STAGE_LIST):
            with self._attempt(STAGE_LIST):
                # As text, because Py4J reads an array with one call per element.
                return list(json.loads(self._arrays.toString(self._tracker.getActiveStageIds())))
        with self._calls.need(STATUS):
            return list(self._context.statusTracker().getActiveStageIds())

    def stage(self, stage_id: int) -> Any:
        """Its `SparkStageInfo`, whose counts can be ten seconds old. None if Spark has none."""
        with self._calls.need(STATUS):
            return self._context.statusTracker().getStageInfo(stage_id)

    def counts(self, stage: Any) -> TaskCounts | None:
        """Counts the tasks of a `SparkStageInfo`. None until they are queued."""
        running, done, count = stage.numActiveTasks, stage.numCompletedTasks, stage.numTasks
        is_barrier = False
        if self._has(TASK_COUNTS):
            with self._attempt(TASK_COUNTS):
                if (tasks := self._task_set(stage.stageId, stage.currentAttemptId)) is None:
                    return None
                running, done, count = _counts(tasks)
                is_barrier = not running and bool(tasks.isBarrier())
        return TaskCounts(running, max(0, count - done - running), is_barrier)

    def names_of_job(self, stage_id: int, attempt: int) -> str | None:
        """The job group and the tags of the stage's job. None until its tasks are queued."""
        if self._has(RANKING):
            with self._attempt(RANKING):
                tasks = self._task_set(stage_id, attempt)
                return tasks and _names_of(tasks)
        return None

    def create_first_pool(self, name: str) -> None:
        """Under the FAIR scheduler, adds a pool that is offered each free slot before all others.

        Spark prefers a pool that runs fewer tasks than its minimum share, so that share is huge. A
        pool of that name which the user has configured stays as it is. Spark never removes a pool.
        """
        with self._attempt(FIRST_POOL):
            root = self._scheduler.rootPool()
            if root.getSchedulableByName(name) is None:
                pool = java_class(self._context, "org.apache.spark.scheduler.Pool")
                modes = java_class(self._context, "org.apache.spark.scheduler.SchedulingMode")
                root.addSchedulable(pool(name, modes.FIFO(), _MORE_TASKS_THAN_SLOTS, 1))

    def put_first(self, stage_id: int, attempt: int, rank: int, keep_place: bool) -> None:
        """Gives the stage that rank in Spark's queue, where the lowest runs first.

        The rank is otherwise the job's id, so a new job would wait for the whole of a long stage.
        With `keep_place`, the tasks wait for their preferred executor, until executors come or go.
        """
        tasks = None
        if self._has(RANKING):
            with self._attempt(RANKING):
                if tasks := self._task_set(stage_id, attempt):
                    _rank(tasks, rank)
        if tasks and keep_place and self._has(LOCALITY):
            with self._attempt(LOCALITY):
                if tasks.myLocalityLevels()[0].toString() == "PROCESS_LOCAL":
                    tasks.localityWaits()[0] = _MILLISECONDS_IN_A_YEAR

    def try_on(self, stage_id: int, job_id: int) -> bool:
        """Makes the calls above in ways that change nothing. False if the stage is not queued."""
        try:
            if (tasks := self._task_set(stage_id, 0)) is None:
                return False
        except Exception as error:
            for call in (TASK_COUNTS, RANKING, LOCALITY):
                self._calls.record_failure(call, error)
            return True
        with self._attempt(TASK_COUNTS):
            _counts(tasks)
            tasks.isBarrier()
        with self._attempt(RANKING):
            _names_of(tasks)
            _rank(tasks, job_id)
        with self._attempt(LOCALITY):
            tasks.myLocalityLevels()[0].toString()
            int(tasks.localityWaits()[0])
        return True

    @functools.cached_property
    def _scheduler(self) -> Any:
        return self._scala.taskScheduler()

    @functools.cached_property
    def _tracker(self) -> Any:
        return self._scala.statusTracker()

    @functools.cached_property
    def _arrays(self) -> Any:
        return java_class(self._context, "java.util.Arrays")

    def _task_set(self, stage_id: int, attempt: int) -> Any:
        found = self._scheduler.taskSetManagerForAttempt(stage_id, attempt)
        return found.get() if found.isDefined() else None


def _counts(tasks: Any) -> tuple[int, int, int]:
    # In this order, a task that ends meanwhile is not taken for one that waits.
    return int(tasks.runningTasks()), int(tasks.tasksSuccessful()), int(tasks.numTasks())


def _names_of(tasks: Any) -> str:
    properties = tasks.taskSet().properties()
    return " ".join(
        properties.getProperty(it, "") for it in ("spark.jobGroup.id", "spark.job.tags")
    )


def _rank(tasks: Any, rank: int) -> None:
    getattr(tasks, "priority_$eq")(rank)
