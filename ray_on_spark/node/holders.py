"""The keeper's end of the Spark tasks that hold a worker's slots.

Each connects, names its turn, and waits for one line: the text that it is to return.
"""

from __future__ import annotations

import contextlib
import socket
from pathlib import Path

from .owner import readable

_WAITING_CONNECTIONS = 1024


class Holders:
    def __init__(self, path: Path, first: socket.socket, turn: int) -> None:
        self.turn = turn
        self.has_lost_one = False  # in this turn
        self._needed = 1
        self._holding = [first]
        self._unnamed: list[socket.socket] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        path.chmod(0o600)
        self._listener.listen(_WAITING_CONNECTIONS)

    @property
    def are_all_here(self) -> bool:
        return len(self._holding) >= self._needed and not self.has_lost_one

    def sockets(self) -> list[socket.socket]:
        """`tend` has something to do when one of them is readable."""
        return [self._listener, *self._unnamed, *self._holding]

    def tend(self) -> None:
        while heard := readable(0, *self.sockets()):
            if (it := heard[0]) is self._listener:
                self._unnamed.append(it.accept()[0])
            elif it in self._unnamed:
                self._unnamed.remove(it)
                self._admit(it)
            else:  # a holder says nothing more, so it has died
                self._holding.remove(it)
                self.has_lost_one = True
                it.close()

    def begin_turn(self, turn: int) -> None:
        """The holders of an earlier one give their slots back."""
        if turn > self.turn:
            self.release("")
            self.turn, self.has_lost_one = turn, False

    def release(self, text: str) -> None:
        while self._holding:
            _send_off(self._holding.pop(), text)

    def _admit(self, holder: socket.socket) -> None:
        try:
            turn, needed = map(int, holder.recv(64).split())
        except (OSError, ValueError):
            turn, needed = -1, 0
        self.begin_turn(turn)
        if turn == self.turn:
            self._holding.append(holder)
            self._needed = needed
        else:
            _send_off(holder, "")


def _send_off(holder: socket.socket, text: str) -> None:
    with contextlib.suppress(OSError), holder:
        holder.sendall(text.encode() + b"\n")
