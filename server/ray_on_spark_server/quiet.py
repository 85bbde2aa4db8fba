"""Keeps our jobs out of what Spark prints, and leaves the user's jobs in it."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from .jobs import advise_on_progress_bar
from .jvm import Console, SubmittedJob

_SECONDS_TO_BEGIN = 30.0  # Spark's status may have dropped the event
_SECONDS_TO_BE_KILLED = 10.0
_SECONDS_BETWEEN_LOOKS = 0.05  # the bar shows a stage after half a second
# A killed task is no fault: its node is leaving, or gets another task. Failed ones still show.
_KILL_WARNINGS = (
    r"(?s)Lost task \S+ in stage {0}\.0 \(TID [^)]*\) \([^)]*\): TaskKilled .*"
    r"|Incomplete task .*in stage {0}(\.0)? \(TID .*"
)

_log = logging.getLogger("ray_on_spark.server")


class Quiet:
    """Whatever goes wrong in here, the job runs on."""

    def __init__(self, console: Console, is_stopped: Callable[[], bool]) -> None:
        self._console = console
        self._is_stopped = is_stopped
        self._advising = threading.Lock()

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
                    name="ray-on-spark quiet",
                    daemon=True,
                ).start()
            raise
        finally:
            with _never_failing():
                undoing.close()

    def cancel(self, job: SubmittedJob) -> None:
        """That puts its stage back on the bar, before the job's own thread has heard of it."""
        with _never_failing():
            self._console.pause_bar()
        job.cancel()

    def _silence(self, job: SubmittedJob, undoing: contextlib.ExitStack) -> int | None:
        """Returns its stage, if there is anything to do about that."""
        console, stage_id, is_on_bar = self._console, None, False
        with _never_failing():
            is_on_bar = console.has_bar()
            if is_on_bar or console.shows_warnings():
                stage_id = self._stage_of(job)
            if is_on_bar and stage_id is not None:
                console.take_off_bar(stage_id)
            is_on_bar = False
        if is_on_bar and not self._is_stopped():
            with self._advising:
                advise_on_progress_bar()
        with _never_failing():
            if stage_id is not None and console.shows_warnings():
                undoing.enter_context(console.without_lines(_KILL_WARNINGS.format(stage_id)))
        return stage_id

    def _stage_of(self, job: SubmittedJob) -> int | None:
        deadline = time.monotonic() + _SECONDS_TO_BEGIN
        while (stage_id := self._console.begun_stage(job.job_id)) is None:
            if job.is_done() or time.monotonic() > deadline:
                return None
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return stage_id

    def _outlast_tasks(self, stage_id: int, undoing: contextlib.ExitStack) -> None:
        """A cancelled stage is back on the bar until they are killed, and would not be wiped."""
        deadline = time.monotonic() + _SECONDS_TO_BE_KILLED
        with _never_failing(), undoing:
            while self._console.is_live(stage_id) and time.monotonic() < deadline:
                if self._is_stopped():
                    return
                self._console.pause_bar()
                time.sleep(_SECONDS_BETWEEN_LOOKS)


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception:
        _log.debug("Could not keep a job out of Spark's output", exc_info=True)
