"""Patches of PySpark and Py4J, so that `spark.stop()` and Ctrl-C do not break the cluster."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ray_on_spark_server.spark.jobs import context_of, is_connect

from .patching import Patch, wrapped

_PORT_OF_NO_CONNECTION = 0


def close_before_stop(session: Any, close: Callable[[], None]) -> Patch:
    """Makes this session's `stop` close the cluster first, while Ray still has its workers.

    PySpark has no callback for a stop. Last seen in PySpark 4.3.
    """

    def close_and_stop(original: Callable[[], None]) -> None:
        try:
            close()
        finally:
            original()

    return wrapped(session if is_connect(session) else session.sparkContext, "stop", close_and_stop)


def interrupt_one_jvm_call(session: Any) -> Patch:
    """Keeps Ctrl-C in one thread's call to the JVM from breaking the calls of all other threads.

    From 0.10.9.8 (its pull request 538), Py4J closes the connection of an interrupted call on both
    sides. But each side also picks connections by the JVM's port, which all of them share. The
    calls that wait for the workers' jobs would fail, and every thread would lose its job group.
    Last seen in Py4J 0.10.9.9.
    """
    if context_of(session) is None:
        return contextlib.nullcontext()
    from py4j.clientserver import ClientServerConnection  # a Connect client may have no Py4J
    from py4j.protocol import Py4JNetworkError

    if not hasattr(ClientServerConnection, "shutdown_socket"):
        return contextlib.nullcontext()

    def close_only_the_interrupted(
        original: Callable[..., None], connection: Any, remote_port: int, local_port: int
    ) -> None:
        """Py4J calls this on each idle connection, and last on the interrupted one."""
        client = connection.java_client
        if connection is not client.get_thread_connection():
            client.deque.appendleft(connection)  # Py4J took it from the other end
            return
        try:
            # The JVM reads nothing more from the interrupted connection until its call returns.
            with contextlib.suppress(OSError, Py4JNetworkError):
                original(client._create_new_connection(), remote_port, _PORT_OF_NO_CONNECTION)
        finally:
            connection.close()

    return wrapped(ClientServerConnection, "shutdown_socket", close_only_the_interrupted)
