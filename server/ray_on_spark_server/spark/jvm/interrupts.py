"""Keeps Ctrl-C in one thread's call to the JVM from breaking the calls of all other threads.

From 0.10.9.8 (its pull request 538), Py4J closes the connection of an interrupted call on both
sides. But each side picks connections by the JVM's port too, which all of them share. So the
calls that wait for the workers' jobs would fail, and every thread would lose its job group.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from py4j.clientserver import ClientServerConnection
from py4j.protocol import Py4JNetworkError

_PORT_OF_NO_CONNECTION = 0


@contextlib.contextmanager
def interrupts_close_one_connection() -> Iterator[None]:
    if not (usual := getattr(ClientServerConnection, "shutdown_socket", None)):
        yield
        return

    def shutdown_socket(connection: Any, remote_port: int, local_port: int) -> None:
        """Py4J calls this on each idle connection, and last on the interrupted one."""
        client = connection.java_client
        if connection is not client.get_thread_connection():
            client.deque.appendleft(connection)  # Py4J took it from the other end
            return
        try:
            # The JVM reads nothing more from the interrupted connection until its call returns.
            with contextlib.suppress(OSError, Py4JNetworkError):
                usual(client._create_new_connection(), remote_port, _PORT_OF_NO_CONNECTION)
        finally:
            connection.close()

    ClientServerConnection.shutdown_socket = shutdown_socket
    try:
        yield
    finally:
        if ClientServerConnection.shutdown_socket is shutdown_socket:
            ClientServerConnection.shutdown_socket = usual
