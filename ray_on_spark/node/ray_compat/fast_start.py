"""Puts off the dashboard and the client server, which the first task can do without."""

from __future__ import annotations

import functools
import os
from typing import Any

from .features import Extra
from .http_guard import READ_KEY
from .http_servers import dashboard_path
from .interfaces import Attribute, Name

LATE_CLIENT_SERVER = Extra(
    "a start ahead of the client server", Name("ray._private.node:Node.start_ray_client_server")
)
LATE_DASHBOARD = Extra(
    "a start ahead of the dashboard",
    Name("ray._private.node:Node.start_api_server", parameters=("include_dashboard",)),
    Attribute("ray._private.node:Node", ("_webui_url",)),
)


def with_late_client_server(base: Any) -> Any:
    class Node(base):
        def start_ray_client_server(self, *args: Any, **kwargs: Any) -> None:
            start = functools.partial(super().start_ray_client_server, *args, **kwargs)
            self.deferred["client server"] = start

    return Node if LATE_CLIENT_SERVER.is_available() else base


def with_late_dashboard(base: Any) -> Any:
    class Node(base):
        def start_api_server(self, *args: Any, **kwargs: Any) -> Any:
            start = functools.partial(super().start_api_server, *args, **kwargs)
            with LATE_DASHBOARD.attempt():
                _announce_dashboard(self, kwargs["include_dashboard"])
                self.deferred["dashboard"] = start
                return None
            return start()

    return Node if LATE_DASHBOARD.is_available() else base


def _announce_dashboard(node: Any, is_included: bool) -> None:
    url = ""
    if is_included:
        params = node._ray_params
        is_local = params.dashboard_host == "127.0.0.1"
        host = params.dashboard_host if is_local else node.node_ip_address
        url = f"{host}:{params.dashboard_port}{dashboard_path(os.environ.get(READ_KEY))}"
    node.get_gcs_client().internal_kv_put(b"webui:url", url.encode(), True, b"dashboard")
    node._webui_url = url
