"""Finds classes in the JVM, and keeps each of our threads on one JVM thread."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

from py4j.clientserver import JavaClient
from py4j.java_gateway import JavaPackage
from py4j.protocol import Py4JError

from .thread_connections import ThreadConnections

_pinning = threading.Lock()


def java_class(context: Any, name: str) -> Any:
    found = functools.reduce(getattr, name.split("."), context._jvm)
    if isinstance(found, JavaPackage):  # Py4J takes any name that it cannot find for a package
        raise AttributeError(f"{name} does not exist in the JVM")
    return found


def require_method(owner: Any, name: str) -> None:
    """For a method that is unsafe to try out. Only a real call shows whether it is blocked."""
    try:
        names = dir(owner)
    except Py4JError:  # the JVM does not list its members
        return
    if name not in names:
        raise AttributeError(f"{name} does not exist in the JVM")


def same_jvm_thread(context: Any) -> contextlib.AbstractContextManager[None]:
    """Inside this block, the local properties that this thread sets reach only its own jobs."""
    connections = pin_our_threads(context)
    return connections.borrowed() if connections else contextlib.nullcontext()


def pin_our_threads(context: Any) -> ThreadConnections | None:
    """None where Py4J pins every thread by itself. Livy's gateway does not."""
    client = context._gateway._gateway_client
    if isinstance(client, JavaClient):
        return None
    with _pinning:
        if not hasattr(client, "ray_on_spark_connections"):
            ours = ThreadConnections(
                client._create_connection, client._get_connection, client._give_back_connection
            )
            client.ray_on_spark_connections = ours
            client._get_connection, client._give_back_connection = ours.take, ours.give_back
            release = client.garbage_collect_object
            client.garbage_collect_object = functools.partial(ours.finalize, release)
    connections: ThreadConnections = client.ray_on_spark_connections
    return connections
