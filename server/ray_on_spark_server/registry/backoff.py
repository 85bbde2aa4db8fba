"""How long to wait after failures: not at all after the first, and then 2, 4, ... seconds."""

from collections.abc import Callable

from .timings import RegistryTimings


class Backoff:
    """`until` is the earliest time for the next attempt."""

    def __init__(self, timings: Callable[[], RegistryTimings] = RegistryTimings) -> None:
        self._timings = timings
        self.until = float("-inf")
        self._streak = 0
        self._last_failure = float("-inf")

    def failed(self, now: float, attempted_at: float) -> None:
        if attempted_at < self._last_failure:
            return  # it began before the last failure, so both have one cause, like a lost executor
        timings = self._timings()
        if now - self.until > timings.backoff_resets_after:
            self._streak = 0
        delay = min(timings.longest_backoff, 2.0 ** min(self._streak, 10)) if self._streak else 0.0
        self._streak += 1
        self._last_failure, self.until = now, now + delay
