"""Ends the Ray Client sessions with one cluster, and no others."""

from __future__ import annotations

import contextlib
import socket
import sys
from typing import Any

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import Attribute, Name, SourceText

CLIENT_SESSIONS = OptionalFeature(
    "the end of this process's Ray Client sessions at a close",
    Name("ray.util.client:_all_contexts"),
    Name("ray.util.client:ray.set_context", call=(1,)),
    Attribute("ray.util.client:_ClientContext", ("client_worker",)),
    SourceText("util/client/worker.py", ("self._conn_str",)),
)


def end_client_sessions(head_host: str, port: int) -> None:
    with CLIENT_SESSIONS.attempt():
        client = sys.modules["ray.util.client"]
        for session in [it for it in client._all_contexts if _leads_to(it, head_host, port)]:
            _end_client_session(client, session)


def _leads_to(session: Any, head_host: str, port: int) -> bool:
    host, _, its_port = getattr(session.client_worker, "_conn_str", "").rpartition(":")
    if its_port != str(port):
        return False
    with contextlib.suppress(OSError):
        found = {it[4][0] for it in socket.getaddrinfo(host.strip("[]"), None)}
        return bool(found & {head_host, "127.0.0.1", "::1"})
    return False


def _end_client_session(client: Any, session: Any) -> None:
    if len(client._all_contexts) > 1:  # Ray's own way would end them all
        session.disconnect()
        client._all_contexts.discard(session)
        return
    before = client.ray.set_context(session)
    client.ray.disconnect()
    client.ray.set_context(before)
