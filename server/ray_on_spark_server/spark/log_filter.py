"""Keeps our jobs out of what Spark prints, and leaves the user's jobs in it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from .jvm import Console, JvmCalls, SubmittedJob
from .jvm.catalog import LOG_FILTER, PROGRESS_BAR

_SECONDS_TO_BEGIN = 30.0  # Spark's status may have dropped the event
_SECONDS_TO_BE_KILLED = 10.0
_SECONDS_BETWEEN_LOOKS = 0.05  # the bar shows a stage after half a second
# A killed task is no fault: its node is leaving, or gets another task. Failed ones still show.
_KILL_WARNINGS = (
    r"(?s)Lost task \S+ in stage {0}\.0 \(TID [^)]*\) \([^)]*\): TaskKilled .*"
    r"|Incomplete task .*in stage {0}(\.0)? \(TID .*"
)


class LogFilter:
    """Whatever goes wrong in here, the job runs on."""

    def __init__(self, console: Console, calls: JvmCalls) -> None:
        self._console = console
        self._calls = calls

    @contextlib.contextmanager
    def about(self, job: SubmittedJob) -> Iterator[None]:
        undoing = contextlib.ExitStack()
        stage_id = self._silence(job, undoing)
        try:
            yield
        except Exception:
            if stage_id is not None:
                threading.Thread(
                    target=self._outlast_tasks,
                    args=(stage_id, undoing.pop_all()),
                    name="ray-on-spark log filter",
                    daemon=True,
                ).start()
            raise
        finally:
            with self._calls.attempt(LOG_FILTER):
                undoing.close()

    def cancel(self, job: SubmittedJob) -> None:
        """That puts its stage back on the bar, before the job's own thread has heard of it."""
        self._pause_bar()
        job.cancel()

    def _silence(self, job: SubmittedJob, undoing: contextlib.ExitStack) -> int | None:
        """Returns its stage, if there is anything to do about that."""
        console, calls, stage_id = self._console, self._calls, None
        if calls.has(PROGRESS_BAR):
            with calls.attempt(PROGRESS_BAR):
                if console.has_bar() and (stage_id := self._stage_of(job)) is not None:
                    console.take_off_bar(stage_id)
        if calls.has(LOG_FILTER):
            with calls.attempt(LOG_FILTER):
                if console.shows_warnings():
                    stage_id = self._stage_of(job) if stage_id is None else stage_id
                    if stage_id is not None:
                        lines = _KILL_WARNINGS.format(stage_id)
                        undoing.enter_context(console.without_lines(lines))
        return stage_id

    def _stage_of(self, job: SubmittedJob) -> int | None:
        if job.job_id is None:
            return None
        deadline = time.monotonic() + _SECONDS_TO_BEGIN
        while (stage_id := self._console.begun_stage(job.job_id)) is None:
            if job.is_done() or time.monotonic() > deadline:
                return None
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return stage_id

    def _outlast_tasks(self, stage_id: int, undoing: contextlib.ExitStack) -> None:
        """A cancelled stage is back on the bar until they are killed, and would not be wiped."""
        deadline = time.monotonic() + _SECONDS_TO_BE_KILLED
        with self._calls.attempt(LOG_FILTER), undoing:
            while self._console.is_live(stage_id) and time.monotonic() < deadline:
                if self._calls.is_stopped():
                    return
                self._pause_bar()
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _pause_bar(self) -> None:
        if self._calls.has(PROGRESS_BAR):
            with self._calls.attempt(PROGRESS_BAR):
                self._console.pause_bar()
