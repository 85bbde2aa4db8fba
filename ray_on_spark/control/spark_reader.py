"""The one reader of Spark. Only `poll` waits for it, in a thread of its own."""

from __future__ import annotations

import dataclasses
import logging
import threading
from collections.abc import Callable

from ray_on_spark_server.jobs import SparkJobs
from ray_on_spark_server.nodes import Ending, Node

from .picture import Reading, SparkView

_TASKS_TO_ASK_ABOUT = 20  # in one poll, since each takes a dozen calls to the JVM

_log = logging.getLogger("ray_on_spark")


class SparkReader:
    def __init__(
        self,
        spark: SparkJobs,
        seconds_since_user_activity: Callable[[], float | None],
        wake_loop: Callable[[], object],
        clock: Callable[[], float],
    ) -> None:
        self.view = SparkView(Reading(None, clock()))
        self._spark = spark
        self._seconds_since_user_activity = seconds_since_user_activity
        self._wake_loop = wake_loop
        self._clock = clock
        self._lock = threading.Lock()
        self._silent_nodes: dict[str, Node] = {}
        self._wants_user_activity = self._wants_executors_released = False

    def ask_about_task(self, node: Node) -> None:
        with self._lock:
            self._silent_nodes[node.node_id] = node

    def ask_about_user_activity(self) -> None:
        self._wants_user_activity = True

    def release_unused_executors(self) -> None:
        self._wants_executors_released = True

    def poll(self) -> None:
        before = self.view
        try:
            self.view = self._read()
        except Exception as error:
            summary = str(error).partition("\n")[0]  # the JVM's has its whole stack trace
            failed = dataclasses.replace(before.load, error=f"{type(error).__name__}: {summary}")
            self.view = SparkView(failed)
        if _but_for_its_time(self.view) != _but_for_its_time(before):
            self._wake_loop()

    def _read(self) -> SparkView:
        if self._spark.is_stopped():
            died = not self._spark.was_stopped_by_user()
            return SparkView(Reading(None, self._clock()), stopped=True, died=died)
        load, away = self._spark.load(), None
        if self._wants_user_activity:
            self._wants_user_activity = False
            away = self._seconds_since_user_activity()
        if self._wants_executors_released:
            self._wants_executors_released = False
            if load and not load.busy:
                self._spark.release_unused_executors()
        return SparkView(
            Reading(load, self._clock()),
            shows_load=load is not None,
            task_failures=self._task_failures(),
            seconds_since_user_activity=away,
        )

    def _task_failures(self) -> dict[str, Ending]:
        with self._lock:
            names = list(self._silent_nodes)[:_TASKS_TO_ASK_ABOUT]
            nodes = [self._silent_nodes.pop(name) for name in names]
        failures = {}
        for node in nodes:
            assert node.owner
            try:
                if ending := self._spark.task_failure(node.spark_job_group_id, node.owner):
                    failures[node.node_id] = ending
            except Exception:  # the node's deadline holds all the same
                _log.debug("Spark did not show the task of %s", node.node_id, exc_info=True)
        return failures


def _but_for_its_time(view: SparkView) -> tuple[object, ...]:
    return view.load.value, view.shows_load, view.stopped, view.task_failures
