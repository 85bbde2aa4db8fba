"""Chooses ports before their servers start, within the user's `port_range` if there is one."""

from __future__ import annotations

import errno
import random
import socket
import time
from collections.abc import Sequence
from typing import Literal

from .spec import family_of

_MOST_WORKER_PORTS = 4000  # they are listed on the raylet's command line


class NoFreePort(Exception):
    """Every port in a part of the user's `port_range` is taken."""


def share(
    port_range: Sequence[int] | None, use: Literal["nodes", "transfers", "workers", "wake-ups"]
) -> range | None:
    """The part of the user's range that is set aside for `use`, or None without a range.

    The uses of TCP get separate parts, because none can see which port another is about to take.
    Wake-ups are UDP, so they can use the whole range.
    """
    if port_range is None:
        return None
    whole = range(port_range[0], port_range[1] + 1)
    quarter = len(whole) // 4
    parts = {"nodes": whole[:quarter], "transfers": whole[quarter : 2 * quarter]}
    return (parts | {"workers": whole[2 * quarter :], "wake-ups": whole})[use]


def shuffled(ports: range, most: int = _MOST_WORKER_PORTS) -> list[int]:
    """A random order makes it unlikely that two nodes on one host try the same port."""
    return random.SystemRandom().sample(ports, min(most, len(ports)))


def bind(sock: socket.socket, host: str, ports: range | None) -> None:
    """Binds to a free port among `ports`, or to any free port."""
    if ports is None:
        sock.bind((host, 0))
        return
    for port in shuffled(ports):
        try:
            sock.bind((host, port))
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise NoFreePort(
        f"Ports {ports[0]} to {ports[-1]} are all taken on {socket.gethostname()}. "
        "Widen port_range."
    )


class PortReservations:
    """Holds ports for Ray's servers until the node ends.

    A socket that is bound but not listening keeps the OS from giving its port to anyone else, while
    a server that asks for that port by number can still take it. Ray could choose the ports itself,
    but in Ray 2.61 the raylet then waits for Ray's agents to start, and on a busy host it gives up.
    """

    def __init__(self, host: str, ports: range | None) -> None:
        self._ports = ports
        self._family = family_of(host)
        self._sockets: list[socket.socket] = []

    def reserve(self) -> int:
        sock = socket.socket(self._family)
        self._sockets.append(sock)
        bind(sock, "", self._ports)
        # Set after binding, because two sockets that both have this option can bind the same port.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(sock.getsockname()[1])

    def close(self) -> None:
        for sock in self._sockets:
            sock.close()


def wait_for_listener(host: str, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        try:
            socket.create_connection((host, port), 5).close()
            return
        except OSError:
            time.sleep(0.02)
