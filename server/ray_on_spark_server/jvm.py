"""Every reach into Spark's JVM, so that an upgrade breaks in one known place."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from py4j.clientserver import JavaClient
from py4j.protocol import Py4JError, Py4JJavaError
from pyspark import RDD
from pyspark.serializers import CPickleSerializer, UTF8Deserializer

from .jobs import Executor, SparkHasStopped
from .nodes import ExecutorName
from .thread_connections import ThreadConnections

_SECONDS_TO_STOP = 3.0
_MOST_ATTEMPTS = 1000
_MILLISECONDS_IN_A_YEAR = 365 * 86_400_000
_KEEPING_ORDER = ("Project", "Filter", "ArrowEvalPython", "BatchEvalPython", "BroadcastHashJoin")
_SHUFFLED = ("Exchange", "HashAggregate", "ObjectHashAggregate", "ShuffledHashJoin")
_LOG4J = "org.apache.logging.log4j"
_STAGE_INFO_FIELDS = (  # in the order of its constructor
    "stageId",
    "attemptNumber",
    "name",
    "numTasks",
    "rddInfos",
    "parentIds",
    "details",
    "taskMetrics",
    "taskLocalityPreferences",
    "shuffleDepId",
    "resourceProfileId",
    "isShufflePushEnabled",
    "shuffleMergerCount",
)

_pinning = threading.Lock()


def java_class(context: Any, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), context._jvm)


def same_jvm_thread(context: Any) -> contextlib.AbstractContextManager[None]:
    """Meanwhile the properties that this thread sets reach its own jobs, and no other thread's."""
    connections = _pin_our_threads(context)
    return connections.borrowed() if connections else contextlib.nullcontext()


def _pin_our_threads(context: Any) -> ThreadConnections | None:
    """None where Py4J pins every thread by itself. Livy's gateway does not."""
    client = context._gateway._gateway_client
    if isinstance(client, JavaClient):
        return None
    with _pinning:
        if not hasattr(client, "ray_on_spark_connections"):
            ours = ThreadConnections(
                client._create_connection, client._get_connection, client._give_back_connection
            )
            client.ray_on_spark_connections = ours
            client._get_connection, client._give_back_connection = ours.take, ours.give_back
            release = client.garbage_collect_object
            client.garbage_collect_object = functools.partial(ours.finalize, release)
    connections: ThreadConnections = client.ray_on_spark_connections
    return connections


class Jvm:
    def __init__(self, context: Any) -> None:
        if context._jsc is None:
            raise SparkHasStopped
        _pin_our_threads(context)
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


class Console:
    """What Spark's driver prints about stages: its progress bar and its warnings."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._scala = context._jsc.sc()

    def has_bar(self) -> bool:
        return self._bar is not None

    def shows_warnings(self) -> bool:
        return self._root_logger is not None and bool(self._root_logger.isWarnEnabled())

    def begun_stage(self, job_id: int) -> int | None:
        """Of a job with one stage, once Spark's status has heard of its beginning."""
        job = self._scala.statusTracker().getJobInfo(job_id)
        if not job.isDefined():
            return None
        stage_id: int = job.get().stageIds()[0]
        live = self._live_stage(stage_id)
        return stage_id if live and live.status().name() != "PENDING" else None

    def is_live(self, stage_id: int) -> bool:
        """A cancelled stage is, until its last task has been killed."""
        return self._live_stage(stage_id) is not None

    def pause_bar(self) -> None:
        """Wipes it, and nothing is drawn for half a second."""
        if self._bar is not None:
            self._bar.finishAll()

    def take_off_bar(self, stage_id: int) -> None:
        """The bar skips a stage that has no submission time. The stage's end gives that back."""
        if not (live := self._live_stage(stage_id)):
            return
        real = live.info()  # the scheduler's own, so it must not change
        untimed = self._stage_info(*(getattr(real, field)() for field in _STAGE_INFO_FIELDS))
        self.pause_bar()  # a redraw that saw the time vanish would end the bar's thread
        getattr(live, "info_$eq")(untimed)
        if real.completionTime().isDefined():
            getattr(live, "info_$eq")(real)

    @contextlib.contextmanager
    def without_lines(self, pattern: str) -> Iterator[None]:
        """Meanwhile Spark's log drops the messages that match as a whole."""
        create, deny, neutral = self._regex_filter
        config, dropping = self._root_logger.get(), create(pattern, None, False, deny, neutral)
        config.addFilter(dropping)
        try:
            yield
        finally:
            config.removeFilter(dropping)

    @functools.cached_property
    def _bar(self) -> Any:
        found = self._scala.progressBar()
        return found.get() if found.isDefined() else None

    @functools.cached_property
    def _root_logger(self) -> Any:
        with contextlib.suppress(Py4JError, TypeError):  # a host may log through something else
            return java_class(self._context, f"{_LOG4J}.LogManager").getRootLogger()
        return None

    @functools.cached_property
    def _regex_filter(self) -> tuple[Any, Any, Any]:
        result = java_class(self._context, f"{_LOG4J}.core.Filter$Result")
        kind = java_class(self._context, f"{_LOG4J}.core.filter.RegexFilter")
        return kind.createFilter, result.DENY, result.NEUTRAL

    @functools.cached_property
    def _stage_info(self) -> Any:
        return java_class(self._context, "org.apache.spark.scheduler.StageInfo")

    @functools.cached_property
    def _pair(self) -> Any:
        return java_class(self._context, "scala.Tuple2")

    @functools.cached_property
    def _live_stages(self) -> Any:
        listener = self._scala.statusStore().listener().get()
        kind = java_class(self._context, "org.apache.spark.status.AppStatusListener")
        field = kind._java_lang_class.getDeclaredField("liveStages")
        field.setAccessible(True)
        return field.get(listener)

    def _live_stage(self, stage_id: int) -> Any:
        return self._live_stages[self._pair(stage_id, 0)]


class StageBell:
    """A Spark listener made of the JDK's own parts, so Py4J needs no callback server."""

    def __init__(self, context: Any) -> None:
        self._is_closed = False
        self._bus = context._jsc.sc().listenerBus()
        self._rings = java_class(context, "java.util.concurrent.Semaphore")(0)
        interface = java_class(context, "org.apache.spark.scheduler.SparkListenerInterface")
        create = java_class(context, "java.beans.EventHandler").create
        self._listeners = [
            create(interface._java_lang_class, self._rings, "release", None, event)
            for event in ("onStageSubmitted", "onStageCompleted")
        ]
        for listener in self._listeners:  # behind the one that keeps Spark's status
            self._bus.addToStatusQueue(listener)

    @classmethod
    def if_possible(cls, context: Any) -> StageBell | None:
        try:
            return cls(context)
        except (Py4JError, TypeError):  # a JDK without java.beans, or a host that bars it
            return None

    def wait(self) -> bool:
        try:
            self._rings.acquire()
            self._rings.drainPermits()
        except (Py4JError, OSError):
            return False
        return not self._is_closed

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(Py4JError, OSError):
            self._rings.release()
            for listener in self._listeners:
                self._bus.removeListener(listener)


def order_after_shuffle(frame: Any) -> list[int] | None:
    """Where rows are in the order that a shuffle left them in, the places of its sort columns.

    None if their order means more than that, or may.
    """
    step = plan = frame._jdf.queryExecution().sparkPlan()
    while (name := step.nodeName()) in _KEEPING_ORDER:
        is_built_left = name == "BroadcastHashJoin" and step.buildSide().toString() == "BuildLeft"
        step = step.children().apply(int(is_built_left))
    if name != "SortMergeJoin":
        return [] if name in _SHUFFLED else None
    order, columns = plan.outputOrdering(), plan.output()
    keys = [columns.indexOf(order.apply(it).child()) for it in range(order.size())]
    return keys if len(keys) == step.leftKeys().size() and -1 not in keys else None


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
