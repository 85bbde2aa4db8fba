"""Optional shortcuts that make `ray start` finish sooner. Each is still useful as of Ray 2.61.

Each `with_` function takes Ray's node class and returns a subclass with one shortcut. If the
installed Ray lacks what the shortcut uses, it returns the class unchanged.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ..ports import wait_for_listener
from ..spec import READ_KEY, join_address
from .features import OptionalFeature
from .http_servers import dashboard_path
from .interfaces import Attribute, Name
from .patching import replaced
from .preforked_services import PreforkedServices

GCS_WAIT = OptionalFeature(
    "a quick first connection to the GCS", Name("ray._private.node:Node._init_gcs_client")
)
_RAYLET_WAITS_SINCE = (2, 54)
AGENT_PORT = OptionalFeature(
    "a raylet that starts ahead of Ray's agents",
    Name("ray._raylet:persist_port", call=(4,), since=_RAYLET_WAITS_SINCE),
    Name("ray._raylet:DASHBOARD_AGENT_LISTEN_PORT_NAME", since=_RAYLET_WAITS_SINCE),
    Name("ray._private.node:Node.start_raylet", since=_RAYLET_WAITS_SINCE),
)
LOG_MONITOR = OptionalFeature(
    "one process fewer on each worker",
    Name("ray._private.node:Node.start_log_monitor"),
    Name("ray._private.services:start_ray_process", parameters=("command",)),
)
_NOT_STARTED = object()
LATE_CLIENT_SERVER = OptionalFeature(
    "a start ahead of the client server", Name("ray._private.node:Node.start_ray_client_server")
)
LATE_DASHBOARD = OptionalFeature(
    "a start ahead of the dashboard",
    Name("ray._private.node:Node.start_api_server", parameters=("include_dashboard",)),
    Attribute("ray._private.node:Node", ("_webui_url",)),
)


def with_gcs_wait(base: Any) -> Any:
    """Waits for the GCS's port first. If Ray tries too soon, it sleeps for a second."""

    class Node(base):
        def _init_gcs_client(self, *args: Any, **kwargs: Any) -> Any:
            with GCS_WAIT.attempt():
                host, _, port = self.gcs_address.rpartition(":")
                wait_for_listener(host.strip("[]"), int(port), timeout=5)
            return super()._init_gcs_client(*args, **kwargs)

    return Node if GCS_WAIT.is_available() else base


def with_agent_port(base: Any) -> Any:
    """Writes the dashboard agent's port file in advance.

    From Ray 2.54, the raylet waits for that file, which the dashboard agent writes once it is up.
    """

    class Node(base):
        def start_raylet(self, *args: Any, **kwargs: Any) -> Any:
            from ray import _raylet

            with AGENT_PORT.attempt():
                _raylet.persist_port(
                    self.get_session_dir_path(),
                    self.node_id,
                    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
                    self._ray_params.dashboard_agent_listen_port,
                )
            return super().start_raylet(*args, **kwargs)

    return Node if AGENT_PORT.is_available() else base


def with_own_log_monitor(base: Any, is_head: bool) -> Any:
    """Records the log monitor's command on a worker, for the boot process to run it itself.

    That saves a process and an import of Ray. A head starts its log monitor as usual, but checks
    the command too, because the head is what warns of lost features.
    """

    class Node(base):
        def start_log_monitor(self, *args: Any, **kwargs: Any) -> None:
            from ray._private import services

            spawn = services.start_ray_process

            def intercept(*its_args: Any, **its_kwargs: Any) -> Any:
                with LOG_MONITOR.attempt():
                    script = _script_in(its_args[0] if its_args else its_kwargs["command"])
                    if not is_head:
                        self.log_monitor_script = script
                        return _NOT_STARTED
                return spawn(*its_args, **its_kwargs)

            with replaced(services, "start_ray_process", intercept):
                super().start_log_monitor(*args, **kwargs)
            for kind, started in list(getattr(self, "all_processes", {}).items()):
                if started == [_NOT_STARTED]:
                    del self.all_processes[kind]

    return Node if LOG_MONITOR.is_available() else base


def _script_in(command: list[str]) -> list[str]:
    if command[:2] != [sys.executable, "-u"] or not command[2].endswith(".py"):
        raise ValueError("the log monitor is no longer run as a plain script")
    return command[2:]


def with_late_client_server(base: Any) -> Any:
    """Leaves the client server for the head proxy to start. The first task does not need it."""

    class Node(base):
        def start_ray_client_server(self, *args: Any, **kwargs: Any) -> None:
            start = functools.partial(super().start_ray_client_server, *args, **kwargs)
            self.deferred["client server"] = start

    return Node if LATE_CLIENT_SERVER.is_available() else base


def with_late_dashboard(base: Any, preforked: PreforkedServices) -> Any:
    """Leaves the dashboard for the head proxy to start. Ray would wait for it to be up."""

    class Node(base):
        def start_api_server(self, *args: Any, **kwargs: Any) -> Any:
            start = functools.partial(super().start_api_server, *args, **kwargs)
            with LATE_DASHBOARD.attempt():
                _announce_dashboard(self, kwargs["include_dashboard"])
                if lazy := preforked.lazy_dashboard:
                    lazy.announce(self.get_gcs_client(), self._webui_url)
                self.deferred["dashboard"] = start
                return None
            preforked.dismiss("dashboard")
            return start()

    if LATE_DASHBOARD.is_available():
        return Node
    preforked.dismiss("dashboard")
    return base


def _announce_dashboard(node: Any, is_included: bool) -> None:
    """Stores the dashboard's future address, which Ray would store once it was up."""
    url = ""
    if is_included:
        params = node._ray_params
        is_local = params.dashboard_host in ("127.0.0.1", "localhost", "::1")
        host = params.dashboard_host if is_local else node.node_ip_address
        url = join_address(host, params.dashboard_port) + dashboard_path(os.environ.get(READ_KEY))
    node.get_gcs_client().internal_kv_put(b"webui:url", url.encode(), True, b"dashboard")
    node._webui_url = url
