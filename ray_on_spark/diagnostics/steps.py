"""Runs the doctor's steps in turn, each with a time limit, and keeps what they found."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from ..errors import RayOnSparkError
from .report import DoctorCheck, Finding

_Result = TypeVar("_Result")
_MOST_LINES = 40
_LONGEST_LINE = 5000  # one warning lists all the calls that a Spark lacks
Step = Callable[[], Finding]


class OutOfTime(Exception):
    """A step did not finish within its time limit."""


class _Interruption(KeyboardInterrupt):
    """A `KeyboardInterrupt`, because a start, a close and Py4J all clean up after those."""


def in_new_thread(call: Callable[[], _Result], seconds: float) -> _Result:
    """Runs `call` in a thread, and raises `OutOfTime` after `seconds`.

    The thread then goes on, so the caller must end whatever it waits for.
    """
    answer: Future[_Result] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)
        except BaseException as error:  # Ray raises SystemExit in a call whose cluster has gone
            answer.set_exception(RuntimeError(repr(error)))

    threading.Thread(target=run, name="ray-on-spark doctor", daemon=True).start()
    if not wait([answer], seconds).done:
        raise OutOfTime
    return answer.result()


def in_this_thread(call: Callable[[], _Result], seconds: float) -> _Result:
    """Runs `call` here, and interrupts it with a signal after `seconds`.

    This is for a call that depends on its thread. Python delivers signals only to the main thread,
    so in any other there is no limit.
    """
    # Python could not put back a handler that it did not install.
    is_possible = signal.getsignal(signal.SIGUSR2) is not None
    if threading.current_thread() is not threading.main_thread() or not is_possible:
        return call()
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise _Interruption

    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR2))
    timer.daemon = True
    usual = signal.signal(signal.SIGUSR2, interrupt)
    timer.start()
    try:
        return call()
    except _Interruption:
        raise OutOfTime from None
    finally:
        is_running = False
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGUSR2, usual)


class Steps:
    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._results: dict[str, tuple[Finding, float]] = {}
        self._causes: dict[str, str] = {}  # for each step that did not pass, the first that failed

    def run(self, name: str, step: Step, needs: Sequence[str] = ()) -> None:
        """An error fails the step, and the steps that name it in `needs` are skipped."""
        if cause := next((self._causes[it] for it in needs if it in self._causes), None):
            self._causes[name] = cause
            self._results[name] = Finding("skipped", f"It depends on: {cause}."), 0
            return
        self._announce(name)
        began = time.monotonic()
        try:
            finding = step()
        except OutOfTime:
            finding = Finding(
                "failed",
                f"It had not finished after {time.monotonic() - began:.0f} s.",
                "If Spark is busy or its executors start slowly, raise startup_timeout.",
            )
        except Exception as error:
            finding = Finding("failed", _describe(error))
        self._results[name] = finding, time.monotonic() - began
        if finding.outcome in ("failed", "skipped"):
            self._causes[name] = name

    def checks(self, redact: Callable[[str], str]) -> tuple[DoctorCheck, ...]:
        # Secrets go first, since one that was cut in half would not be found.
        return tuple(
            DoctorCheck(name, it.outcome, _shortened(redact(it.detail)), redact(it.fix), seconds)
            for name, (it, seconds) in self._results.items()
        )


def _describe(error: Exception) -> str:
    if isinstance(error, RayOnSparkError):
        return str(error)
    # The JVM's stack frames begin with a tab.
    lines = [it for it in str(error).splitlines() if it.strip() and not it.startswith("\t")]
    return f"{type(error).__name__}: " + "\n".join(dict.fromkeys(lines))


def _shortened(text: str) -> str:
    lines = [it[:_LONGEST_LINE] for it in text.splitlines()]
    if len(lines) > _MOST_LINES:
        half = _MOST_LINES // 2
        lines[half:-half] = [f"({len(lines) - _MOST_LINES} lines left out)"]
    return "\n".join(lines)
