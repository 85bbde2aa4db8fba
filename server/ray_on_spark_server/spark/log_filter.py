"""Keeps the workers' jobs off Spark's progress bar, and their killed tasks out of its log."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from .jvm import Console, JvmCalls, SubmittedJob
from .jvm.catalog import LOG_FILTER, PROGRESS_BAR

_SECONDS_TO_BEGIN = 30.0  # Spark's status may have dropped the event
_SECONDS_TO_BE_KILLED = 10.0
_SECONDS_BETWEEN_POLLS = 0.05  # the bar shows a stage after half a second
# A killed task is no fault: its node is ending, or gets another task. Failed tasks still show.
_KILL_WARNINGS = (
    r"(?s)Lost task \S+ in stage {0}\.0 \(TID [^)]*\) \([^)]*\): TaskKilled .*"
    r"|Incomplete task .*in stage {0}(\.0)? \(TID .*"
)


class LogFilter:
    """The user's jobs are not affected. If a call in here fails, the job still runs."""

    def __init__(self, console: Console, calls: JvmCalls) -> None:
        self._console = console
        self._calls = calls

    @contextlib.contextmanager
    def hiding(self, job: SubmittedJob) -> Iterator[None]:
        undoing = contextlib.ExitStack()
        stage_id = self._hide(job, undoing)
        try:
            yield
        except Exception:
            if stage_id is not None:
                threading.Thread(
                    target=self._keep_hidden_until_killed,
                    args=(stage_id, undoing.pop_all()),
                    name="ray-on-spark log filter",
                    daemon=True,
                ).start()
            raise
        finally:
            with self._calls.attempt(LOG_FILTER):
                undoing.close()

    def cancel(self, job: SubmittedJob) -> None:
        """Pauses the bar, since a cancel shows the stage again before its thread notices."""
        self._pause_bar()
        job.cancel()

    def _hide(self, job: SubmittedJob, undoing: contextlib.ExitStack) -> int | None:
        """Returns the id of the job's stage, if there was anything to hide."""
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
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return stage_id

    def _keep_hidden_until_killed(self, stage_id: int, undoing: contextlib.ExitStack) -> None:
        """A cancelled stage is drawn again until its tasks are killed, and then never erased."""
        deadline = time.monotonic() + _SECONDS_TO_BE_KILLED
        with self._calls.attempt(LOG_FILTER), undoing:
            while self._console.is_live(stage_id) and time.monotonic() < deadline:
                if self._calls.is_stopped():
                    return
                self._pause_bar()
                time.sleep(_SECONDS_BETWEEN_POLLS)

    def _pause_bar(self) -> None:
        if self._calls.has(PROGRESS_BAR):
            with self._calls.attempt(PROGRESS_BAR):
                self._console.pause_bar()
