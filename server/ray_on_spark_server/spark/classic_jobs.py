"""`SparkJobs` for a classic session, in which each job has a job group of its own."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from pyspark import SparkFiles

from ..nodes import Cause, Ending, TaskShape
from .errors import read_executor_loss, read_spark_error
from .jobs import Executor, Job, SparkLoad, StageListener
from .jvm import (
    Console,
    ExtraCores,
    Jvm,
    JvmCalls,
    JvmStageListener,
    SubmittedJob,
    TaskSets,
    catalog,
    prepare,
    try_jvm_calls,
)
from .log_filter import LogFilter
from .profiles import profile_for

_STAGE_NAME = "ray-on-spark"
_BACKLOG_NAME = "ray-on-spark backlog"
_POOL_NAME = "ray-on-spark"
# A stage's id and attempt.
_Stage = tuple[int, int]

_submitting = threading.Lock()


@dataclass
class _Run:
    is_cancelled: bool = False
    submitted: SubmittedJob | None = None


class ClassicJobs:
    """Our stages are told from the user's by their names, which are set as the call site."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._jvm = Jvm(self._context)
        self._calls = JvmCalls(self._context)
        self._task_sets = TaskSets(self._context)
        self._log_filter = LogFilter(Console(self._calls), self._calls)
        self._on_next_job: list[Callable[[str], None]] = []  # called with its group
        self._slots_per_executor = 1
        self._runs: dict[str, _Run] = {}  # by job group
        self._stage_is_ours: dict[int, bool] = {}
        self._queued: dict[_Stage, bool] = {}  # those that can be ranked, and whether each is ours
        self._job_names: dict[_Stage, str] = {}  # looked up when first needed
        self._ranks: dict[_Stage, int] = {}
        self._extra_cores = ExtraCores(context)
        self._extra_cores_in_use: Mapping[str, float] = {}
        self._pool: str | None = None  # for the workers' jobs
        self._task_variables: set[str] = set()  # those that we added to the user's tasks
        self._settings: Mapping[str, str] = {}

    def run(self, job: Job) -> str:
        run = self._runs[job.group_id] = _Run()
        try:
            run.submitted = submitted = self._submit(job, run)
            while self._on_next_job:
                self._on_next_job.pop()(job.group_id)
            with self._log_filter.hiding(submitted):
                if run.is_cancelled:
                    self._log_filter.cancel(submitted)
                return "".join(dict.fromkeys(submitted.result()))
        finally:
            self._runs.pop(job.group_id, None)

    def cancel(self, group_id: str) -> None:
        if run := self._runs.get(group_id):
            run.is_cancelled = True
            if run.submitted:
                self._log_filter.cancel(run.submitted)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """The trial has a thread of its own, so that it takes place while the job's task runs."""
        has_ended, tried = threading.Event(), list[Future[None]]()
        with self._calls.trial(), ThreadPoolExecutor(1, "ray-on-spark trial") as pool:

            def begin(group_id: str) -> None:
                tried.append(pool.submit(try_jvm_calls, self._context, group_id, has_ended.is_set))

            self._on_next_job = [begin]
            try:
                yield
            finally:
                self._on_next_job = []
                has_ended.set()
            for it in tried:
                it.result()

    def prepare_for(self, slots_per_executor: int, shapes: Iterable[TaskShape]) -> None:
        self._slots_per_executor = slots_per_executor
        for shape in shapes:
            self._with_shape(self._context.emptyRDD(), shape)

    def _with_shape(self, rdd: Any, shape: TaskShape) -> Any:
        with self._calls.need(catalog.PROFILES):
            return rdd.withResources(profile_for(self._context, shape, self.conf))

    def _submit(self, job: Job, run: _Run) -> SubmittedJob:
        context, task = self._context, job.bound_task()
        with self._calls.need(catalog.JOB_GROUPS):
            context.setJobGroup(job.group_id, job.description, interruptOnCancel=True)
        # Pickling a task goes through state that PySpark shares between threads.
        with _submitting:
            if run.is_cancelled:
                raise RuntimeError(f"[SPARK_JOB_CANCELLED] {job.group_id} was never submitted.")
            rdd = self._jvm.partitions_on(job.executor, job.tasks)
            prepared = prepare(rdd.map(lambda _: task()), without=self._task_variables)
            if job.shape:  # only now, or it would be pickled with those variables
                prepared = self._with_shape(prepared, job.shape)
        name = _BACKLOG_NAME if job.is_backlog else _STAGE_NAME
        with self._calls.need(catalog.JOB_GROUPS):
            context.setLocalProperty("callSite.short", job.description if job.is_load else name)
            if job.goes_first and self._pool:
                context.setLocalProperty("spark.scheduler.pool", self._pool)
        return SubmittedJob(self._calls, prepared, job.group_id)

    def is_stopped(self) -> bool:
        return self._calls.is_stopped()

    def was_stopped_by_user(self) -> bool:
        return self._jvm.was_stopped_by_user()

    def conf(self) -> dict[str, str]:
        with self._calls.need(catalog.SETTINGS):
            return dict(self._context.getConf().getAll())

    def driver_addresses(self) -> tuple[str, str]:
        conf = self._context.getConf()
        host = conf.get("spark.driver.host")
        return host, conf.get("spark.driver.bindAddress", host)

    def executors(self) -> list[Executor]:
        return self._jvm.executors()

    def load(self) -> SparkLoad:
        known, self._stage_is_ours = self._stage_is_ours, {}
        running, waiting, barrier, is_changing = 0, 0, 0, False
        self._queued = {}
        for stage_id in self._task_sets.active_stage_ids():
            if known.get(stage_id):
                self._stage_is_ours[stage_id] = True
            elif stage := self._task_sets.stage(stage_id):
                if stage.name == _BACKLOG_NAME:
                    continue
                self._stage_is_ours[stage_id] = ours = stage.name == _STAGE_NAME
                if ours:
                    continue
                if (counts := self._task_sets.counts(stage)) is None:
                    is_changing = True
                    continue
                running, waiting = running + counts.running, waiting + counts.waiting
                barrier = max(barrier, counts.waiting * counts.is_waiting_barrier)
                if counts.waiting:
                    self._queued[stage_id, stage.currentAttemptId] = False
        self._queued |= {(it, 0): True for it, ours in self._stage_is_ours.items() if ours}
        busy = not all(self._stage_is_ours.values())
        worker_jobs = sum(self._stage_is_ours.values())
        if (slots := self._jvm.total_slots()) is None:
            slots = self._slots_per_executor * sum(it.is_default for it in self.executors())
        if (executor_ids := self._jvm.executor_ids()) is not None:
            self._extra_cores.forget_all_but(executor_ids)
        return SparkLoad(
            slots,
            running,
            waiting,
            busy,
            worker_jobs,
            is_changing,
            self._jvm.leaving_executors(),
            executor_ids,
            self._jvm.can_choose_executors(),
            barrier,
            self._extra_cores.may_work() and self._jvm.can_choose_executors(),
            self._extra_cores_in_use,
        )

    def session_load(self) -> None:
        return None

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        if self.conf().get("spark.scheduler.mode", "").upper() == "FAIR":
            self._pool = _POOL_NAME
            with _submitting:
                self._task_sets.create_first_pool(_POOL_NAME)
        try:
            yield
        finally:
            if not self.is_stopped():
                self.keep_extra_cores({})

    def keep_extra_cores(self, wanted: Mapping[str, int]) -> None:
        self._extra_cores_in_use = self._extra_cores.keep(wanted)

    def can_add_cores(self) -> bool:
        some_executor = min(self._jvm.executor_ids() or [""])
        return self._jvm.can_choose_executors() and self._extra_cores.try_out(some_executor)

    def put_first(self, ranks: Mapping[str, int]) -> frozenset[str]:
        """It knows only the stages that `load` last found."""
        self._ranks = {it: self._ranks[it] for it in self._queued if it in self._ranks}
        self._job_names = {
            it: names
            for it in self._queued
            if (names := self._job_names.get(it) or self._task_sets.names_of_job(*it))
        }
        found = set()
        for stage, names in self._job_names.items():
            is_ours = self._queued[stage]
            # Spark puts a prefix before a tag that comes from a session.
            matches = names.split()[:1] if is_ours else [it for it in ranks if it in names]
            for name in ranks.keys() & matches:
                if not is_ours or self._has_waiting_tasks(stage[0]):
                    found.add(name)
                if ranks[name] != self._ranks.get(stage):
                    self._task_sets.put_first(*stage, ranks[name], keep_place=is_ours)
                    self._ranks[stage] = ranks[name]
        return frozenset(found if self._task_sets.can_rank() else ranks)

    def _has_waiting_tasks(self, stage_id: int) -> bool:
        stage = self._task_sets.stage(stage_id)
        counts = stage and self._task_sets.counts(stage)
        return bool(counts and counts.waiting)

    def stage_listener(self) -> StageListener | None:
        return JvmStageListener.if_possible(self._calls)

    def executor_loss(self, executor_id: str) -> Ending | None:
        if (reason := self._jvm.why_executor_went(executor_id)) is None:
            return None
        return read_executor_loss(f"Spark lost executor {executor_id}. {reason}".strip())

    def task_failure(self, group_id: str, task_id: str) -> Ending | None:
        error = self._jvm.task_error(group_id, int(task_id))
        return None if error is None else read_spark_error(error, otherwise=Cause.TASK_KILLED)

    def release_unused_executors(self, but: Collection[str]) -> None:
        least = self._context.getConf().get("spark.dynamicAllocation.minExecutors", "0")
        self._jvm.release_unused_executors(keep=int(least), but=but)

    def set_task_environment(self, variables: Mapping[str, str]) -> None:
        with _submitting:
            environment = self._context.environment
            for name in self._task_variables:
                environment.pop(name, None)
            self._task_variables = variables.keys() - environment.keys()  # keep the user's values
            environment.update({name: variables[name] for name in self._task_variables})

    def set_temporary_conf(self, settings: Mapping[str, str]) -> None:
        self._jvm.change_settings(remove=self._settings, add=settings)
        self._settings = settings

    def python_paths(self) -> list[str]:
        root = SparkFiles.getRootDirectory()
        return [path for path in sys.path if path.startswith(root)]
