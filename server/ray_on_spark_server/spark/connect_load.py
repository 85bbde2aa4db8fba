"""What a Spark Connect client can see of Spark's load: the progress of its session's queries."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from .jobs import SparkLoad

_INTERVAL_SETTING, _INTERVAL = "spark.connect.progress.reportInterval", "500ms"
_OUR_THREADS = "ray-on-spark"


class SessionLoad:
    """Counts the running and waiting tasks of the queries that this process is waiting for."""

    def __init__(self, spark: Any) -> None:
        self._spark = spark
        self._queries: dict[str | None, tuple[int, int]] = {}  # by operation id

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        conf, has_set_interval = self._spark.conf, False
        with contextlib.suppress(Exception):  # reports then come every 2 s
            if conf.get(_INTERVAL_SETTING, None) is None:
                conf.set(_INTERVAL_SETTING, _INTERVAL)
                has_set_interval = True
        self._spark.registerProgressHandler(self._note)
        try:
            yield
        finally:
            with contextlib.suppress(Exception):  # the server may have gone
                if has_set_interval and not self._spark.is_stopped:
                    conf.unset(_INTERVAL_SETTING)
            with contextlib.suppress(ValueError):  # the user has cleared all handlers
                self._spark.removeProgressHandler(self._note)

    def load(self) -> SparkLoad:
        counts = list(self._queries.values())
        running, waiting = sum(it for it, _ in counts), sum(it for _, it in counts)
        return SparkLoad(0, running, waiting, busy=bool(counts), can_choose_executors=False)

    def _note(
        self, stages: Iterable[Any], inflight_tasks: int, operation_id: str | None, done: bool
    ) -> None:
        """PySpark calls this in the thread that runs the query, with these keywords."""
        if done:
            self._queries.pop(operation_id, None)
        elif not threading.current_thread().name.startswith(_OUR_THREADS):
            waiting = max(0, unfinished_tasks(stages) - inflight_tasks)
            self._queries[operation_id] = inflight_tasks, waiting


def unfinished_tasks(stages: Iterable[Any]) -> int:
    """Of the stages that seem to be running.

    The report also lists stages that have not begun, and stages that Spark will skip. Neither kind
    has a finished task. If no stage has one, the largest counts, since too low a count
    would leave Spark waiting beside idle workers.
    """
    unfinished = [it for it in stages if not it.done and it.num_completed_tasks < it.num_tasks]
    begun = [it for it in unfinished if it.num_completed_tasks]
    chosen = begun or sorted(unfinished, key=lambda it: it.num_tasks)[-1:]
    return sum(it.num_tasks - it.num_completed_tasks for it in chosen)
