"""A Python process on a real pseudo-terminal, and the screen that its user would see."""

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import textwrap
import unicodedata
from pathlib import Path

from tests.support.waiting import wait_until

_TAKE_TERMINAL = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n"


class Terminal:
    def __init__(self, process, descriptor, columns):
        self.process = process
        self._descriptor = descriptor
        self._columns = columns
        self._received = b""

    def output(self):
        with contextlib.suppress(OSError):  # nothing has the other end any more
            while select.select([self._descriptor], [], [], 0)[0]:
                self._received += os.read(self._descriptor, 65536)
        return self._received.decode(errors="replace")

    def screen(self):
        """With what has scrolled off. The last row is the cursor's, if there is anything on it."""
        rows, row, column = [[]], 0, 0
        for token in re.findall(r"(?s)\x1b\[[\d;?]*[A-Za-z]|.", self.output()):
            if token == "\r":
                column = 0
            elif token == "\n":
                row += 1
            elif token == "\x1b[K":
                del rows[row][column:]
            elif token == "\x1b[2K":
                rows[row] = []
            elif token == "\x1b[1A":
                row -= 1
            elif len(token) == 1:
                cells = [token, ""] if unicodedata.east_asian_width(token) == "W" else [token]
                if column + len(cells) > self._columns:
                    row, column = row + 1, 0
                    rows.append([])
                rows[row] += " " * (column - len(rows[row]))
                rows[row][column : column + len(cells)] = cells
                column += len(cells)
            rows += [[] for _ in range(row + 1 - len(rows))]
        return "\n".join("".join(it).rstrip() for it in rows).rstrip().splitlines()

    def type(self, text):
        os.write(self._descriptor, text.encode())

    def wait_for(self, pattern, timeout=60):
        def is_shown():
            return any(re.search(pattern, row) for row in self.screen())

        wait_until(is_shown, lambda: "\n".join([f"{pattern!r} in:", *self.screen()]), timeout)

    def finish(self, timeout=60):
        """Returns the last screen."""

        def has_ended():
            self.output()
            return self.process.poll() is not None

        wait_until(has_ended, lambda: "\n".join(["the end of:", *self.screen()]), timeout)
        return self.screen()


@contextlib.contextmanager
def on_terminal(script, columns=80, stdout=None, **variables):
    """What is typed is not echoed."""
    ours, theirs = os.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    modes = termios.tcgetattr(theirs)
    modes[3] = modes[3] & ~termios.ECHO | termios.NOFLSH
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    with subprocess.Popen(
        [sys.executable, "-c", _TAKE_TERMINAL + textwrap.dedent(script)],
        stdin=theirs,
        stdout=stdout or theirs,
        stderr=theirs,
        env={**os.environ, "TERM": "xterm", "PYSPARK_PYTHON": sys.executable, **variables},
        cwd=Path(__file__).parents[2],
        start_new_session=True,
    ) as process:
        os.close(theirs)
        try:
            yield Terminal(process, ours, columns)
        finally:
            process.kill()
            os.close(ours)
