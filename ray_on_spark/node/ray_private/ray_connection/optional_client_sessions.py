"""Ends the Ray Client sessions with one cluster, and no others."""

from __future__ import annotations

import contextlib
import socket
from typing import Any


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
