"""Progress on standard error: one live line on a terminal, plain lines elsewhere."""

from __future__ import annotations

import sys
import time

from . import live_line

_SECONDS_BETWEEN_PLAIN_LINES = 2.0

_line = live_line.LiveLine()


class Progress:
    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._is_live = self._is_over = False
        self._shown = ""
        self._shown_at = float("-inf")

    def __enter__(self) -> Progress:
        self._is_live = self._enabled and live_line.is_possible()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        _line.withdraw(self)

    def update(self, text: str) -> None:
        """Show how things stand. Without a terminal, quick changes are skipped."""
        if self._is_live:
            _line.show(self, text)
            if self._is_over:  # another thread reported late
                _line.withdraw(self)
        elif text != self._shown and (
            time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_PLAIN_LINES
        ):
            self.say(text)

    def say(self, text: str) -> None:
        """Print a line that stays."""
        self._shown, self._shown_at = text, time.monotonic()
        if self._enabled:
            with live_line.ignoring_broken_streams():
                sys.stderr.write(text + "\n")
                sys.stderr.flush()
