"""What the launcher needs from a Spark application, classic or Connect."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from ..nodes import Ending, ExecutorName, TaskShape

# What only PySpark can tell a task: its "id", its "gpus", and the "paths" of added modules.
TaskFacts = dict[str, Any]
_NO_BAR = "create the session with spark.ui.showConsoleProgress=false"


class SparkHasStopped(Exception):
    pass


class UnsupportedSpark(Exception):
    """It lacks or bars a call for which there is no fallback."""


@dataclass(frozen=True)
class Job:
    group_id: str
    description: str
    task: Callable[[TaskFacts], str]  # must pickle by value
    tasks: int = 1
    shape: TaskShape | None = None
    executor: ExecutorName | None = None  # where its tasks should run; they must check
    is_backlog: bool = False  # it is there only to be counted: neither a worker's nor load
    is_load: bool = False  # workers hand it slots, as they do a job of the user's

    def bound_task(self) -> Callable[[], str]:
        """The task, ready to be called on an executor."""
        task = self.task

        def call() -> str:
            import sys

            from pyspark import SparkFiles, TaskContext

            context = TaskContext.get()
            gpus = context.resources().get("gpu")
            root = SparkFiles.getRootDirectory()
            paths = [path for path in sys.path if path.startswith(root)]
            addresses = list(gpus.addresses) if gpus else []
            return task({"id": str(context.taskAttemptId()), "gpus": addresses, "paths": paths})

        return call


@dataclass(frozen=True)
class Executor:
    host: str
    cores: int  # 0 where Spark does not show them
    executor_id: str = ""  # empty where Spark does not show it
    is_default: bool = True  # not one of a resource profile's own


@dataclass(frozen=True)
class SparkLoad:
    """Tasks are counted without those that hold Ray nodes."""

    total_slots: int
    running_tasks: int
    waiting_tasks: int
    busy: bool
    worker_jobs: int = 0  # also those of other Ray clusters in the application
    is_changing: bool = False  # a stage has begun whose tasks are not yet in the queue
    leaving_executors: frozenset[str] = frozenset()  # the ids of those being decommissioned
    executor_ids: frozenset[str] | None = None  # None in local mode, and where Spark hides them
    can_choose_executors: bool = True  # for a job's tasks


class StageListener(Protocol):
    def wait(self) -> bool:
        """Until a stage begins or ends. False once it is closed, or Spark has gone."""

    def close(self) -> None: ...


class SparkJobs(Protocol):
    def run(self, job: Job) -> str:
        """Returns its tasks' text. Call it from a fresh thread, named `ray-on-spark ...`."""

    def cancel(self, group_id: str) -> None: ...

    def trial(self) -> AbstractContextManager[None]:
        """Tries each call into the JVM beside the next job, and then warns of those that fail.

        Raises `UnsupportedSpark` for one that is needed.
        """

    def expect(self, slots_per_executor: int, shapes: Iterable[TaskShape]) -> None:
        """What the plan has found, and will ask for. Raises `UnsupportedSpark` for a shape."""

    def is_stopped(self) -> bool: ...

    def was_stopped_by_user(self) -> bool:
        """Of a stopped application: whether this process stopped it, or it died."""

    def conf(self) -> dict[str, str]: ...

    def driver_addresses(self) -> tuple[str, str]:
        """This process's host as executors know it, and the address to listen on."""

    def executors(self) -> list[Executor] | None:
        """None where Spark does not show them."""

    def load(self) -> SparkLoad | None:
        """None where Spark does not show it."""

    def task_failure(self, group_id: str, task_id: str) -> Ending | None:
        """How that task of that job ended, if it has failed and Spark shows it."""

    def executor_loss(self, executor_id: str) -> Ending | None:
        """If Spark has lost that executor, and shows it."""

    def put_first(self, ranks: Mapping[str, int]) -> bool:
        """Moves those job groups' tasks ahead of the user's, the lowest rank furthest.

        False if one of them is not yet in Spark's queue.
        """

    def stage_listener(self) -> StageListener | None:
        """None where Spark cannot ring one."""

    def release_unused_executors(self, but: Collection[str]) -> None:
        """Under dynamic allocation, give up now the default executors that hold nothing."""

    def give_to_users_tasks(self, variables: Mapping[str, str]) -> None:
        """Put these in the environment of Python tasks made from now on, in place of the last.

        They travel inside each task, and are in no setting.
        """

    def set_for_now(self, settings: Mapping[str, str]) -> None:
        """Gives the running application settings that it lacks, in place of the last."""

    def python_paths(self) -> list[str]:
        """Where this process finds the modules that were added to the application."""


def is_connect(session: Any) -> bool:
    return ".connect." in type(session).__module__


@functools.cache
def advise_on_progress_bar(remedy: str = _NO_BAR) -> None:
    """Once in a process."""
    logging.getLogger("ray_on_spark.server").warning(
        "Spark's progress bar will show each Ray worker as a stage that does not end. "
        "To turn it off, %s.",
        remedy,
    )
