"""Reads and reorders the task sets in Spark's scheduler, of which each stage has one."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from .availability import JvmCalls
from .catalog import LOCALITY, RANKING, REQUEUING, STAGE_LIST, STATUS, TASK_COUNTS
from .gateway import java_class, require_method

_MILLISECONDS_IN_A_YEAR = 365 * 86_400_000


class TaskSets:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._calls = calls = JvmCalls(context)
        self._scala, self._has, self._attempt = calls.scala, calls.has, calls.attempt

    def can_rank(self) -> bool:
        return self._has(RANKING)

    def can_move_tasks(self) -> bool:
        """Whether a slot can be taken from one task and given to a chosen other."""
        return self._has(RANKING, LOCALITY, REQUEUING)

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

    def running_and_waiting(self, stage: Any) -> tuple[int, int] | None:
        """Counts the tasks of a `SparkStageInfo`. None until they are queued."""
        running, done, count = stage.numActiveTasks, stage.numCompletedTasks, stage.numTasks
        if self._has(TASK_COUNTS):
            with self._attempt(TASK_COUNTS):
                if (tasks := self._task_set(stage.stageId, stage.currentAttemptId)) is None:
                    return None
                running, done, count = _counts(tasks)
        return running, max(0, count - done - running)

    def job_group(self, stage_id: int) -> str | None:
        """None until the stage's tasks are queued."""
        if self._has(RANKING):
            with self._attempt(RANKING):
                tasks = self._task_set(stage_id, 0)
                return tasks and _group_of(tasks)
        return None

    def put_first(self, stage_id: int, rank: int) -> None:
        """Gives the stage that rank in Spark's queue, where the lowest runs first.

        The rank is otherwise the job's id, so a new job would wait for the whole of a long stage.
        The tasks are also made to wait for their preferred executor, until executors come or go.
        """
        tasks = None
        if self._has(RANKING):
            with self._attempt(RANKING):
                if tasks := self._task_set(stage_id, 0):
                    _rank(tasks, rank)
        if tasks and self._has(LOCALITY):
            with self._attempt(LOCALITY):
                if tasks.myLocalityLevels()[0].toString() == "PROCESS_LOCAL":
                    tasks.localityWaits()[0] = _MILLISECONDS_IN_A_YEAR

    def rank_stages(self, rank_of: Callable[[str | None], int | None]) -> set[str | None]:
        """Ranks stages by their job group. Returns the ranked groups that have tasks waiting."""
        waiting = set()
        for stage_id in self.active_stage_ids() if self._has(RANKING) else ():
            stage = self.stage(stage_id)
            with self._attempt(RANKING):
                if not (tasks := stage and self._task_set(stage_id, stage.currentAttemptId)):
                    continue
                if (rank := rank_of(group := _group_of(tasks))) is not None:
                    _rank(tasks, rank)
                    if (counts := self.running_and_waiting(stage)) and counts[1]:
                        waiting.add(group)
        return waiting

    @contextlib.contextmanager
    def held_back(self, stage_id: int) -> Iterator[None]:
        """Inside this block, its tasks take a free slot only where their input is cached."""
        stage, before = self.stage(stage_id), []
        with self._attempt(LOCALITY):
            tasks = stage and self._task_set(stage_id, stage.currentAttemptId)
            levels = tasks.myLocalityLevels() if tasks else []
            nearest = self._nearest()
            self._revive_offers()  # tried first, since the stage could not resume without it
            before = list(levels)
            for place in range(len(before)):
                levels[place] = nearest
        try:
            yield
        finally:
            if before:
                with self._attempt(LOCALITY):
                    for place, level in enumerate(before):
                        levels[place] = level
                    self._revive_offers()

    def running_tasks(self, group_id: str) -> list[int]:
        """The attempt ids of that job group's running tasks."""
        stages = [it for it in self.active_stage_ids() if self.job_group(it) == group_id]
        with self._attempt(REQUEUING):
            sets = (tasks for it in stages if (tasks := self._task_set(it, 0)))
            return [it for tasks in sets for it in _running(tasks)]
        return []

    def requeue_task(self, attempt_id: int, reason: str) -> bool:
        """Spark runs a killed task again, and counts no failure. False if the call failed."""
        with self._attempt(REQUEUING):
            self._scala.killTaskAttempt(attempt_id, True, reason)
            return True
        return False

    def try_on(self, stage_id: int, job_id: int) -> bool:
        """Makes the calls above in ways that change nothing. False if the stage is not queued."""
        try:
            if (tasks := self._task_set(stage_id, 0)) is None:
                return False
        except Exception as error:
            for call in (TASK_COUNTS, RANKING, LOCALITY, REQUEUING):
                self._calls.record_failure(call, error)
            return True
        with self._attempt(TASK_COUNTS):
            _counts(tasks)
        with self._attempt(RANKING):
            _group_of(tasks)
            _rank(tasks, job_id)
        with self._attempt(LOCALITY):
            tasks.myLocalityLevels()[0].toString()
            int(tasks.localityWaits()[0])
            self._nearest()
            self._revive_offers()
        with self._attempt(REQUEUING):
            _running(tasks)
            require_method(self._scala, "killTaskAttempt")  # a call would kill a task, or warn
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

    def _nearest(self) -> Any:
        return java_class(self._context, "org.apache.spark.scheduler.TaskLocality").PROCESS_LOCAL()

    def _revive_offers(self) -> None:
        self._scala.schedulerBackend().reviveOffers()


def _counts(tasks: Any) -> tuple[int, int, int]:
    # In this order, a task that ends meanwhile is not taken for one that waits.
    return int(tasks.runningTasks()), int(tasks.tasksSuccessful()), int(tasks.numTasks())


def _group_of(tasks: Any) -> str | None:
    group: str | None = tasks.taskSet().properties().getProperty("spark.jobGroup.id")
    return group


def _rank(tasks: Any, rank: int) -> None:
    getattr(tasks, "priority_$eq")(rank)


def _running(tasks: Any) -> list[int]:
    return [int(it) for it in tasks.runningTasksSet().mkString(" ").split()]
