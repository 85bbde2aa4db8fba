"""This process's connection to Ray, where that takes Ray's private interfaces.

Nothing here imports Ray for a user who has not, and nothing here is a patch.
"""

from __future__ import annotations

import contextlib
import socket
import sys
from typing import Any

from ..node.ray_compat.features import OptionalFeature, require
from ..node.ray_compat.http_servers import TOKENS_SINCE
from ..node.ray_compat.interfaces import Attribute, Name, SourceText

DRIVER_STATE = OptionalFeature(
    "a direct check of which cluster this process is connected to",
    Name("ray._private.worker:global_worker.connected"),
    Name("ray._private.worker:global_worker.node"),
)
DRIVER_ONLY_SHUTDOWN = OptionalFeature(
    "a close that spares Ray Client sessions with other clusters",
    Name("ray._private.client_mode_hook:disable_client_hook", call=(0,)),
)
CLIENT_SESSIONS = OptionalFeature(
    "the end of this process's Ray Client sessions at a close",
    Name("ray.util.client:_all_contexts"),
    Name("ray.util.client:ray.set_context", call=(1,)),
    Attribute("ray.util.client:_ClientContext", ("client_worker",)),
    SourceText("util/client/worker.py", ("self._conn_str",)),
)
FRESH_AUTOSCALER_VERSION = OptionalFeature(
    "request_resources after a change of autoscaler in this process",
    SourceText("autoscaler/v2/utils.py", ("cached_is_autoscaler_v2",)),
)
_CONFIG = Name("ray._raylet:Config.initialize")
_TOKEN_CACHE = Name("ray._raylet:AuthenticationTokenLoader.reset_cache", since=TOKENS_SINCE)


def is_imported() -> bool:
    """Whether Ray's import has finished. Another thread may be halfway through it."""
    spec = getattr(sys.modules.get("ray"), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def is_connected() -> bool:
    """Whether this process is connected to any Ray cluster."""
    ray = sys.modules.get("ray")
    return bool(ray and getattr(ray, "is_initialized", bool)())


def is_driver_of(address: str) -> bool:
    """Whether this process is connected to that cluster directly, and not by Ray Client."""
    if not is_imported():
        return False
    with DRIVER_STATE.attempt():
        worker = sys.modules["ray._private.worker"].global_worker
        return bool(worker.connected and worker.node and worker.node.gcs_address == address)
    ray = sys.modules["ray"]
    if not is_connected() or ray.util.client.ray.is_connected():
        return False
    return bool(ray.get_runtime_context().gcs_address == address)


def reread_settings() -> None:
    """Makes Ray read its TLS variables and its token again. Ray 2.61 still reads them only once.

    A process that is connected to another cluster keeps that cluster's settings.
    """
    if not is_imported() or is_connected():
        return
    require((_CONFIG, _TOKEN_CACHE))
    raylet = sys.modules["ray._raylet"]
    raylet.Config.initialize("")
    if not _TOKEN_CACHE.fault():
        raylet.AuthenticationTokenLoader.instance().reset_cache()


def forget_autoscaler_version() -> None:
    """Clears Ray's cache of whether the cluster has autoscaler v1 or v2.

    Ray 2.61 still keeps the first cluster's answer, and would send `request_resources` of a later
    cluster to the wrong autoscaler.
    """
    if utils := sys.modules.get("ray.autoscaler.v2.utils"):
        vars(utils)["cached_is_autoscaler_v2"] = None


def disconnect(address: str, client_port: int) -> None:
    """Disconnects from that cluster and no other. Ray ends a driver whose head has gone."""
    if not is_imported():
        return
    head_host = address.rpartition(":")[0].strip("[]")
    with CLIENT_SESSIONS.attempt():
        client = sys.modules["ray.util.client"]
        for session in [it for it in client._all_contexts if _leads_to(it, head_host, client_port)]:
            _end_client_session(client, session)
    if is_driver_of(address):
        with _without_client_hook():
            sys.modules["ray"].shutdown()


def _leads_to(session: Any, head_host: str, port: int) -> bool:
    host, _, its_port = getattr(session.client_worker, "_conn_str", "").rpartition(":")
    if its_port != str(port):
        return False
    with contextlib.suppress(OSError):
        found = {it[4][0] for it in socket.getaddrinfo(host.strip("[]"), None)}
        return bool(found & {head_host, "127.0.0.1", "::1"})
    return False


def _end_client_session(client: Any, session: Any) -> None:
    if len(client._all_contexts) > 1:  # Ray's own `disconnect` would end them all
        session.disconnect()
        client._all_contexts.discard(session)
        return
    before = client.ray.set_context(session)
    client.ray.disconnect()
    client.ray.set_context(before)


def _without_client_hook() -> contextlib.AbstractContextManager[None]:
    """Otherwise `ray.shutdown()` goes to a Ray Client session, if there is one."""
    if not DRIVER_ONLY_SHUTDOWN.is_available():
        return contextlib.nullcontext()
    return sys.modules["ray._private.client_mode_hook"].disable_client_hook()
