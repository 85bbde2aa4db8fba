"""Progress on standard error: one live line on a terminal, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from typing import TYPE_CHECKING

from .text import one_line

if TYPE_CHECKING:
    from rich.live import Live
    from rich.text import Text

_FRAMES_PER_SECOND = 8
_SPINNER = "|/-\\"
_CUT = "..."
_SECONDS_BETWEEN_PLAIN_LINES = 2.0

_log = logging.getLogger("ray_on_spark")


class Progress:
    """What one wait shows. Inside `with`, on a terminal, its updates go to the live line."""

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled
        self._is_live = self._is_over = False
        self._shown = ""
        self._shown_at = float("-inf")

    def __enter__(self) -> Progress:
        self._is_live = self._enabled and has_terminal()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        _line.withdraw(self)

    def update(self, text: str) -> None:
        """Shows how things stand. Without a terminal, quick changes are skipped."""
        if self._is_live:
            _line.show(self, text)
            if self._is_over:  # another thread reported late
                _line.withdraw(self)
        elif text != self._shown and (
            time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_PLAIN_LINES
        ):
            self.say(text)

    def say(self, text: str) -> None:
        """Prints a line that stays."""
        self._shown, self._shown_at = text, time.monotonic()
        if self._enabled:
            _line.erase()
            with _ignoring_broken_streams():
                sys.stderr.write(text + "\n")
                sys.stderr.flush()


def has_terminal() -> bool:
    """Whether standard error is a terminal on which a line can be redrawn."""
    with _ignoring_broken_streams():
        is_terminal = sys.stderr.isatty() and os.isatty(sys.stderr.fileno())
        return is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")
    return False


class _LiveLine:
    """The process's one live line, drawn by rich. Of several waits, the last to update has it.

    Rich's redirection of stdout and stderr is off: it reformats what the user prints, and cannot
    reach the JVM or a logging handler that exists already. Instead the line fills its row, so that
    the terminal begins any other output on the next row.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._texts: dict[Progress, str] = {}
        self._text = ""  # the last of them, which rich's thread reads without the lock
        self._live: Live | None = None

    def show(self, owner: Progress, text: str) -> None:
        with self._lock, _ignoring_broken_streams():
            self._texts.pop(owner, None)
            self._texts[owner] = self._text = one_line(text)
            if self._live is None:
                self._start()

    def withdraw(self, owner: Progress) -> None:
        with self._lock, _ignoring_broken_streams():
            self._texts.pop(owner, None)
            if self._texts:
                self._text = next(reversed(self._texts.values()))
            elif live := self._live:
                self._live = None
                _log.removeFilter(self._erase_before)
                live.stop()

    def erase(self) -> None:
        """Until the next frame, so that a line of our own takes its place."""
        if live := self._live:
            with _ignoring_broken_streams():
                live.console.file.write("\r\x1b[K")
                live.console.file.flush()

    def _erase_before(self, _record: logging.LogRecord) -> bool:
        self.erase()
        return True

    def _start(self) -> None:
        from rich.console import Console  # only now, since most processes have no terminal
        from rich.live import Live

        console = Console(
            file=sys.stderr, force_terminal=True, force_interactive=True, force_jupyter=False
        )

        def frame() -> Text:
            # Rich would measure another stream, or believe $COLUMNS.
            with _ignoring_broken_streams():
                columns, rows = os.get_terminal_size(console.file.fileno())
                console.size = columns or 80, rows or 24
            return _row(self._text, console.width)

        self._live = Live(
            get_renderable=frame,
            console=console,
            refresh_per_second=_FRAMES_PER_SECOND,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        _log.addFilter(self._erase_before)
        self._live.start(refresh=True)
        console.show_cursor()  # a process that is killed would leave it hidden


def _row(text: str, columns: int) -> Text:
    """A spinner and `text`, as wide as the terminal. The counts come last, so the start is cut."""
    from rich.cells import cell_len, set_cell_size
    from rich.text import Text

    width = columns - 3
    if cell_len(text) > width:
        while text and cell_len(text) > width - len(_CUT):
            text = text[1:]
        text = _CUT + text
    spinner = _SPINNER[int(time.monotonic() * _FRAMES_PER_SECOND) % len(_SPINNER)]
    return Text(set_cell_size(f"{spinner} {text}", columns), no_wrap=True)


def _ignoring_broken_streams() -> contextlib.AbstractContextManager[None]:
    # Hosts close standard error, set it to None, or replace it with part of a file object.
    return contextlib.suppress(OSError, ValueError, AttributeError)


_line = _LiveLine()
