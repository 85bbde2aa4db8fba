"""Tells the raylet its agent's port, which it would otherwise wait to hear from the agent."""

from __future__ import annotations

from typing import Any

from .features import Extra
from .interfaces import Name

_RAYLET_WAITS_SINCE = (2, 54)
AGENT_PORT = Extra(
    "a raylet that starts ahead of its agent",
    Name("ray._raylet:persist_port", call=(4,), since=_RAYLET_WAITS_SINCE),
    Name("ray._raylet:DASHBOARD_AGENT_LISTEN_PORT_NAME", since=_RAYLET_WAITS_SINCE),
    Name("ray._private.node:Node.start_raylet", since=_RAYLET_WAITS_SINCE),
)


def with_agent_port(base: Any) -> Any:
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
