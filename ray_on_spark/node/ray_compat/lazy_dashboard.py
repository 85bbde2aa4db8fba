"""Leaves the dashboard unstarted until something connects to its port.

The port listens from the start, and the dashboard takes that very socket over. A first caller
therefore only waits in the socket's queue, and is admitted or refused by the dashboard like any
other. One of Ray's agents calls too if it has an event to report, such as the loss of a node, so
none is missed. This needs the dashboard to be preforked (`preforked_services.py`).
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from typing import Any

from ..spec import NodeSpec, family_of
from .features import OptionalFeature
from .installation import release
from .interfaces import Name, SourceText
from .patching import replaced

# An earlier dashboard answers before it knows the nodes, and is one small process anyway.
_SINCE = (2, 47)
_KEY = _NAMESPACE = b"dashboard"
LAZY_DASHBOARD = OptionalFeature(
    "a dashboard that starts on first use",
    Name("ray._private.ray_constants:DASHBOARD_ADDRESS", since=_SINCE),
    SourceText("dashboard/http_server_head.py", ("aiohttp.web.TCPSite(",), since=_SINCE),
)


class LazyDashboard:
    """The dashboard's port. It is readable once a caller waits."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._port = listener.getsockname()[1]

    @classmethod
    def listening(cls, spec: NodeSpec, options: dict[str, Any]) -> LazyDashboard | None:
        """Returns None if the dashboard cannot wait, or has work to do without a caller."""
        reports_usage = os.environ.get("RAY_USAGE_STATS_ENABLED") == "1"
        if not spec.dashboard_host or spec.is_monitored or reports_usage or release() < _SINCE:
            return None
        host, port = options["dashboard_host"], options["dashboard_port"]
        with contextlib.suppress(OSError, OverflowError):  # Ray meets the same, and reports it
            if LAZY_DASHBOARD.is_available():
                return cls(socket.create_server((host, port), family=family_of(host)))
        return None

    def fileno(self) -> int:
        return self._listener.fileno()

    def announce(self, gcs: Any, address: str) -> None:
        """Stores the address where `ray job submit` and the state API look for it."""
        gcs.internal_kv_put(_KEY, address.encode(), True, _NAMESPACE)

    @contextlib.contextmanager
    def handing_over(self, gcs: Any) -> Iterator[None]:
        """In the head proxy, around Ray's start of the dashboard."""
        self.close()
        # Ray checks that the port is free, and then waits for the dashboard to store its address.
        gcs.internal_kv_del(_KEY, False, _NAMESPACE)
        with self._instead_of_binding(lambda _: None):
            yield

    def taking_over(self) -> contextlib.AbstractContextManager[None]:
        """In the dashboard's process. The socket that it binds to the port becomes the listener."""
        return self._instead_of_binding(lambda it: os.dup2(self.fileno(), it.fileno(), False))

    def close(self) -> None:
        self._listener.close()

    def _instead_of_binding(self, action: Any) -> contextlib.AbstractContextManager[None]:
        usual, family = socket.socket.bind, self._listener.family

        def bind(sock: socket.socket, address: Any) -> None:
            if sock.family == family and address[1] == self._port:
                action(sock)
            else:
                usual(sock, address)

        return replaced(socket.socket, "bind", bind)
