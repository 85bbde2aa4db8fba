"""What the launcher needs from a Spark application, classic or Connect."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from .nodes import Ending

# What only PySpark can tell a task: its "id", its "gpus", and the "paths" of added modules.
TaskFacts = dict[str, Any]


class SparkHasStopped(Exception):
    pass


@dataclass(frozen=True)
class TaskShape:
    """What each task asks Spark for, where that is not the application's default."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Job:
    group_id: str
    description: str
    task: Callable[[TaskFacts], str]  # must pickle by value
    tasks: int = 1
    shape: TaskShape | None = None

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
    cores: int


@dataclass(frozen=True)
class SparkLoad:
    """Tasks are counted without those that hold Ray nodes."""

    total_slots: int
    running_tasks: int
    waiting_tasks: int
    busy: bool
    worker_jobs: int = 0  # also those of other Ray clusters in the application


class SparkJobs(Protocol):
    def run(self, job: Job) -> str:
        """Run the job from this thread, which must be a fresh one. Returns its tasks' text."""

    def cancel(self, group_id: str) -> None: ...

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

    def release_unused_executors(self) -> None:
        """Under dynamic allocation, give up now the default executors that hold nothing."""

    def give_to_users_tasks(self, variables: Mapping[str, str]) -> None:
        """Put these in the environment of Python tasks made from now on, in place of the last.

        They travel inside each task, and are in no setting.
        """

    def python_paths(self) -> list[str]:
        """Where this process finds the modules that were added to the application."""


def is_connect(session: Any) -> bool:
    return ".connect." in type(session).__module__
