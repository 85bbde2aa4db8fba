"""Progress on standard error: one live line on a terminal, plain lines elsewhere.

One line on a terminal that is redrawn in place, and makes way for whatever else is printed.

The cursor stays visible and waits at the line's start. So a killed process leaves the terminal as
it was, and what Spark's JVM prints begins at the margin.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from rich.cells import cell_len

from .text import one_line

_SECONDS_BETWEEN_FRAMES = 0.125
_ERASE_TO_END = "\x1b[K"
_CUT = "..."


def is_possible() -> bool:
    return _is_terminal(sys.stderr) and os.environ.get("TERM") not in ("dumb", "unknown")


def ignoring_broken_streams() -> contextlib.AbstractContextManager[None]:
    # Hosts close standard error, set it to None, or replace it with part of a file object.
    return contextlib.suppress(OSError, ValueError, AttributeError)


class LiveLine:
    """Several threads may have something to show. The latest text has the line."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._texts: dict[object, str] = {}
        self._undoing = contextlib.ExitStack()
        self._spinner = itertools.cycle("|/-\\")
        self._is_drawn = self._is_mid_line = False

    def show(self, owner: object, text: str) -> None:
        with self._lock, ignoring_broken_streams():
            is_first = not self._texts
            self._texts.pop(owner, None)
            self._texts[owner] = one_line(text)
            if is_first:
                self._begin()

    def withdraw(self, owner: object) -> None:
        with self._lock, ignoring_broken_streams():
            if self._texts.pop(owner, None) is not None and not self._texts:
                self._undoing.close()

    def _begin(self) -> None:
        self._stream, self._write, self._pid = sys.stderr, sys.stderr.write, os.getpid()
        self._is_mid_line = False
        over = threading.Event()
        self._undoing.callback(self._erase)
        self._undoing.callback(over.set)
        for stream in filter(_is_terminal, {sys.stdout, sys.stderr}):
            self._intercept(stream)
        threading.Thread(target=self._spin, args=(over,), name="progress", daemon=True).start()

    def _intercept(self, stream: Any) -> None:
        """On the stream itself, since a logging handler keeps the one that it was made with."""
        own, usual = vars(stream).get("write"), stream.write
        stream.write = functools.partial(self._make_way, stream, usual)
        if own:
            self._undoing.callback(setattr, stream, "write", own)
        else:
            self._undoing.callback(delattr, stream, "write")

    def _make_way(self, stream: Any, write: Callable[[str], int], text: str) -> int:
        if not text or os.getpid() != self._pid:  # in a fork, the lock may be held for good
            return write(text)
        with self._lock:
            self._erase()
            self._is_mid_line = text[-1] != "\n"
            count = write(text)
            stream.flush()
            return count

    def _spin(self, over: threading.Event) -> None:
        while True:
            with self._lock, ignoring_broken_streams():
                if over.is_set():
                    return
                if self._texts and not self._is_mid_line:
                    self._draw(next(reversed(self._texts.values())))
            over.wait(_SECONDS_BETWEEN_FRAMES)

    def _draw(self, text: str) -> None:
        columns = os.get_terminal_size(self._stream.fileno()).columns or 80
        line = f"{next(self._spinner)} {_ending(text, columns - 3)}"[: columns - 1]
        self._is_drawn = True
        self._write(f"\r{line}{_ERASE_TO_END}\r")
        self._stream.flush()

    def _erase(self) -> None:
        if self._is_drawn:
            with ignoring_broken_streams():
                self._write(f"\r{_ERASE_TO_END}")
                self._stream.flush()
            self._is_drawn = False


def _ending(text: str, cells: int) -> str:
    """The counts come last, so the start is what goes."""
    if cell_len(text) <= cells:
        return text
    while text and cell_len(text) > cells - len(_CUT):
        text = text[1:]
    return _CUT + text


def _is_terminal(stream: Any) -> bool:
    with ignoring_broken_streams():
        return bool(stream.isatty() and os.isatty(stream.fileno()) and hasattr(stream, "__dict__"))
    return False


_SECONDS_BETWEEN_PLAIN_LINES = 2.0

_line = LiveLine()


class Progress:
    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._is_live = self._is_over = False
        self._shown = ""
        self._shown_at = float("-inf")

    def __enter__(self) -> Progress:
        self._is_live = self._enabled and is_possible()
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
            with ignoring_broken_streams():
                sys.stderr.write(text + "\n")
                sys.stderr.flush()
