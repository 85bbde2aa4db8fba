"""Starts the head's client server and dashboard, which the first task does not need."""

from __future__ import annotations

import contextlib
import os
import socket
import time
import traceback
from collections.abc import Callable

from .. import processes
from ..folder import NodeFolder
from ..logs import error_of
from ..processes import describe_exit, readable
from ..ray_compat.dashboard_variables import silent_dashboard
from ..ray_compat.preforked_services import PreforkedServices
from ..ray_compat.started_node import StartedNode
from ..spec import NodeSpec

CLIENT_SERVER, DASHBOARD = "client server", "dashboard"
_SPARE_CORES = 0.8


class Services:
    """Both start when a core is free, or when they are due. A lazy dashboard waits to be used."""

    def __init__(self, spec: NodeSpec, node: StartedNode, preforked: PreforkedServices) -> None:
        self._spec = spec
        self._node = node
        self._preforked = preforked
        self._folder = NodeFolder(spec.folder)
        self._due = float("inf")
        self._errors: dict[str, str] = {}  # of each that has been started; empty if it came up
        self._asking, self._asked = socket.socketpair()

    def start_within(self, seconds: float) -> None:
        self._due = min(self._due, time.monotonic() + seconds)

    def start_now(self, name: str) -> str | None:
        """Returns None until that service has been started, and then its error or ""."""
        self.start_within(0)
        if name == DASHBOARD:
            self._asking.close()
        return self.problems().get(name, "") if name in self._errors else None

    def problems(self) -> dict[str, str]:
        """The error of each of the head's services that does not work, by name."""
        dead = {
            name: f"It {describe_exit(code)}. {error_of(self._folder, log)}".strip()
            for name, (log, code) in self._node.dead_services().items()
        }
        return dead | {name: error for name, error in dict(self._errors).items() if error}

    def run(self) -> None:
        lazy = self._preforked.lazy_dashboard
        callers = [lazy] if lazy else []
        # On a busy host, the workers and the first tasks get the cores until the services are due.
        while time.monotonic() < self._due and processes.idle_cores(0.5) < _SPARE_CORES:
            if readable(0, *callers):
                break
        self._start(CLIENT_SERVER, lambda start: start())
        if lazy:
            readable(None, lazy, self._asked)
        self._start(DASHBOARD, self._start_dashboard)

    def _start(self, name: str, run: Callable[[Callable[[], None]], None]) -> None:
        error_text = ""
        try:
            with self._preforked.starting(name):
                if start := self._node.deferred.get(name):
                    run(start)
        except Exception as error:
            traceback.print_exc()
            error_text = error_of(self._folder, name) or str(error).strip() or repr(error)
        self._errors[name] = error_text

    def _start_dashboard(self, start: Callable[[], None]) -> None:
        if os.environ.get("RAY_USAGE_STATS_ENABLED") == "0":
            if self._spec.dashboard_host is None:
                return  # its process would run only to report usage
            os.environ.update(silent_dashboard(self._folder.path))
        # A new dashboard reads the head's events, but skips a file that is half an hour old.
        for events in self._folder.ray_logs.glob("events/*.log"):
            events.touch()
        lazy = self._preforked.lazy_dashboard
        with lazy.handing_over(self._node.gcs_client()) if lazy else contextlib.nullcontext():
            start()
