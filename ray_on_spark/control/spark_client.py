"""The loop's client for Spark."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping

from ray_on_spark_server.nodes import LOCAL_EXECUTOR, Ending, ExecutorName, Node
from ray_on_spark_server.spark.backlog import Backlog, Wanted
from ray_on_spark_server.spark.jobs import SparkJobs, SparkLoad

from . import timings
from .periodic import Pace
from .state import Reading, SparkView

_TASKS_TO_ASK_ABOUT = 20  # in one poll, since each takes a dozen calls to the JVM

_log = logging.getLogger("ray_on_spark")


class SparkReader:
    """Reads Spark's load, and carries out what the loop wants of Spark's scheduler.

    Only `poll` waits for Spark, and it runs in a thread of its own. The other methods leave
    something for the next poll. The latest result is in `view`.
    """

    def __init__(
        self,
        spark: SparkJobs,
        seconds_since_user_activity: Callable[[], float | None],
        pace: Pace,
        wake_loop: Callable[[], object],
        clock: Callable[[], float],
    ) -> None:
        self.view = SparkView(Reading(None, clock()))
        self._spark = spark
        self._seconds_since_user_activity = seconds_since_user_activity
        self._pace = pace
        self._wake_loop = wake_loop
        self._clock = clock
        self._lock = threading.Lock()
        self._asked_about: dict[str, Node] = {}
        self._wants_user_activity = self._has_listener = False
        self._executors_to_keep: Collection[str] | None = None  # None: none are to be released
        self._executors_asked_at = self._executors_hold_until = float("-inf")
        self._ranks: Mapping[str, int] = {}
        self._ranks_changed_at = float("-inf")
        self._backlog = Backlog(spark)
        self._backlog_wanted: Wanted = {}
        self._extra_cores: Mapping[str, int] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Inside this block, Spark is also polled whenever a stage begins or ends."""
        if (listener := self._spark.stage_listener()) is None:
            yield
            return

        def listen() -> None:
            while listener.wait():
                self._pace.wake()
            self._has_listener = False

        thread = threading.Thread(target=listen, name="ray-on-spark stage listener", daemon=True)
        self._has_listener = True
        thread.start()
        try:
            yield
        finally:
            listener.close()
            thread.join(2)

    def put_first(self, ranks: Mapping[str, int]) -> None:
        is_new, self._ranks = bool(ranks.items() - self._ranks.items()), ranks
        if is_new:
            self._ranks_changed_at = self._clock()
            self._pace.wake()

    def ask_about_executors(self) -> None:
        self._executors_asked_at = self._clock()
        if self.view.executors is None and not self.view.load.error:
            self._pace.wake()

    def ask_about_task(self, node: Node) -> None:
        with self._lock:
            self._asked_about[node.node_id] = node

    def ask_about_user_activity(self) -> None:
        self._wants_user_activity = True

    def release_unused_executors(self, but: Collection[str]) -> None:
        self._executors_to_keep = but

    def keep_backlog(self, wanted: Wanted) -> None:
        is_new, self._backlog_wanted = wanted != self._backlog_wanted, wanted
        if is_new:
            self._pace.wake()

    def keep_extra_cores(self, wanted: Mapping[str, int]) -> None:
        is_new, self._extra_cores = wanted != self._extra_cores, wanted
        if is_new:
            self._pace.wake()

    def close(self) -> None:
        """Call this only after the last `poll`."""
        self._backlog_wanted = {}
        self._backlog.close()

    def poll(self) -> None:
        before = self.view
        try:
            self.view = self._read()
        except Exception as error:
            summary = str(error).partition("\n")[0]  # a JVM error includes its stack trace
            failed = dataclasses.replace(before.load, error=f"{type(error).__name__}: {summary}")
            self.view = SparkView(failed)
        if _without_its_time(self.view) != _without_its_time(before):
            self._wake_loop()

    def _read(self) -> SparkView:
        if self._spark.is_stopped():
            died = not self._spark.was_stopped_by_user()
            return SparkView(Reading(None, self._clock()), stopped=True, died=died)
        self._backlog.keep(self._backlog_wanted)
        self._spark.keep_extra_cores(extra_cores := self._extra_cores)
        load, away = self._spark.load(), None
        if self._wants_user_activity:
            self._wants_user_activity = False
            away = self._seconds_since_user_activity()
        to_keep, self._executors_to_keep = self._executors_to_keep, None
        if to_keep is not None and load and not load.busy:
            self._spark.release_unused_executors(but=to_keep)
        session_load = None if load else self._spark.session_load()
        if seen := load or session_load:
            self._set_pace(seen)
        return SparkView(
            Reading(load, self._clock()),
            shows_load=load is not None,
            task_failures=self._task_failures(),
            seconds_since_user_activity=away,
            executors=self._executors(),
            session_load=session_load,
            ranked=self._rank() if load else frozenset(),
            has_extra_cores=bool(extra_cores),
        )

    def _rank(self) -> frozenset[str]:
        ranks = self._ranks
        ranked = self._spark.put_first(ranks) if ranks else frozenset()
        is_recent = self._clock() - self._ranks_changed_at < timings.current().read_interval
        if is_recent and ranks.keys() - ranked:  # not queued yet
            self._pace.soon(timings.current().spark_read_until_ranked)
        return ranked

    def _set_pace(self, load: SparkLoad) -> None:
        if load.is_changing:
            self._pace.soon(timings.current().spark_read_after_new_stage)
        elif load.busy or not self._has_listener:
            self._pace.soon(timings.current().spark_read_interval_busy)

    def _executors(self) -> tuple[ExecutorName, ...] | None:
        if self._clock() - self._executors_asked_at > timings.current().list_executors_for:
            return None
        if self.view.executors is not None and self._clock() < self._executors_hold_until:
            return self.view.executors
        self._executors_hold_until = self._clock() + timings.current().executor_list_max_age
        return tuple(
            LOCAL_EXECUTOR if it.executor_id == LOCAL_EXECUTOR[1] else (it.host, it.executor_id)
            for it in self._spark.executors() or ()
            if it.is_default and it.executor_id
        )

    def _task_failures(self) -> dict[str, Ending]:
        with self._lock:
            names = list(self._asked_about)[:_TASKS_TO_ASK_ABOUT]
            nodes = [self._asked_about.pop(name) for name in names]
        failures = {}
        for node in nodes:
            try:
                if ending := self._failure_of(node):
                    failures[node.node_id] = ending
            except Exception:  # the node's deadline still applies
                _log.debug("Spark did not show the task of %s", node.node_id, exc_info=True)
        return failures

    def _failure_of(self, node: Node) -> Ending | None:
        """If the worker outlives its task, or is being diagnosed, only its executor matters."""
        assert node.owner
        if node.executor and (node.sharing.socket or node.awaits_diagnosis):
            return self._spark.executor_loss(node.executor[1])
        return self._spark.task_failure(node.spark_job_group_id, node.owner)


def _without_its_time(view: SparkView) -> tuple[object, ...]:
    loads = view.load.value, view.session_load, view.shows_load
    return *loads, view.stopped, view.task_failures, view.executors, view.ranked
