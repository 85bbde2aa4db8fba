"""OS-chosen ports that are known before their servers start."""

from __future__ import annotations

import socket
import time

from .spec import family_of


class PortReservations:
    """A socket that is bound but does not listen keeps the OS from giving its port to anyone else,
    while a server that names the port can still take it. Ray could choose for itself, but a raylet
    then waits for its agents to start, and on a busy host gives up.
    """

    def __init__(self, host: str) -> None:
        self._family = family_of(host)
        self._sockets: list[socket.socket] = []

    def reserve(self) -> int:
        holder = socket.socket(self._family)
        self._sockets.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        return int(holder.getsockname()[1])

    def close(self) -> None:
        for holder in self._sockets:
            holder.close()


def wait_for_listener(host: str, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), 5).close()
            return
        except OSError:
            time.sleep(0.02)
