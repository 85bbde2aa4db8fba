"""Runs a function repeatedly in a thread: whenever it is woken, and at a steady pace anyway."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

# A round costs more in a large cluster, and the interpreter is shared with the user's code. So the
# rests between rounds are stretched until the thread uses at most this share of a core.
_SHARE_OF_A_CORE_AT_REST = 0.02
_SHARE_OF_A_CORE_WHEN_WOKEN = 0.2
_SHARE_OF_A_CORE_WHEN_SOON = 0.05
_LONGEST_REST_SECONDS = 3.0
_SECONDS_TO_FINISH = 4.0

_log = logging.getLogger("ray_on_spark")


class Pace(Protocol):
    """What the repeated function may ask of its `Repeater`."""

    def wake(self) -> object: ...

    def soon(self, seconds: float) -> None:
        """Shortens the rest after the present round."""


class Repeater:
    """One such thread. Each call of the function is a *round*.

    It can be woken before it runs, so that the parts which wake it can be built before its
    function.
    """

    def __init__(self, name: str, period: float) -> None:
        self._name = name
        self._period = period
        self._soon = float("inf")
        self._woken = threading.Event()
        self._stopped = False
        self._progress = threading.Condition()
        self._rounds_begun = self._rounds_done = 0

    def wake(self) -> int:
        """Returns the number of a round that begins after this call."""
        next_round = self._rounds_begun + 1
        self._woken.set()
        return next_round

    def soon(self, seconds: float) -> None:
        self._soon = min(self._soon, seconds)

    def wait_for(self, round_number: int, timeout: float) -> None:
        with self._progress:
            self._progress.wait_for(
                lambda: self._stopped or self._rounds_done >= round_number, timeout
            )

    @contextlib.contextmanager
    def running(self, work: Callable[[], None]) -> Iterator[None]:
        thread = threading.Thread(
            target=self._run, args=(work,), name=f"ray-on-spark {self._name}", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            with self._progress:
                self._stopped = True
                self._progress.notify_all()
            self._woken.set()
            thread.join(_SECONDS_TO_FINISH)

    def _run(self, work: Callable[[], None]) -> None:
        last_error = ""
        while True:
            self._woken.clear()
            if self._stopped:
                return
            self._rounds_begun += 1
            before = time.thread_time()
            try:
                work()
            except Exception as error:
                if repr(error) != last_error:
                    _log.exception("The cluster's %s failed; trying again", self._name)
                last_error = repr(error)
            cost = time.thread_time() - before
            with self._progress:
                self._rounds_done = self._rounds_begun
                self._progress.notify_all()
            rest = min(max(self._period, cost / _SHARE_OF_A_CORE_AT_REST), _LONGEST_REST_SECONDS)
            rest = min(rest, max(self._soon, cost / _SHARE_OF_A_CORE_WHEN_SOON))
            self._soon = float("inf")
            done_at = time.monotonic()
            if self._woken.wait(rest) and not self._stopped:
                pause = min(cost / _SHARE_OF_A_CORE_WHEN_WOKEN, self._period)
                time.sleep(max(0.0, done_at + pause - time.monotonic()))
