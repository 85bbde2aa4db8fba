"""Lets a worker's `ray start` stay as its log monitor, which saves importing Ray once more."""

from __future__ import annotations

import sys
from typing import Any

from .features import Extra
from .interfaces import Name
from .patching import replaced

LOG_MONITOR = Extra(
    "one process fewer on each worker",
    Name("ray._private.node:Node.start_log_monitor"),
    Name("ray._private.services:start_ray_process", parameters=("command",)),
)
_NOT_STARTED = object()


def with_own_log_monitor(base: Any, is_head: bool) -> Any:
    """A head starts the usual process, but reads the command too, to know what workers find."""

    class Node(base):
        def start_log_monitor(self, *args: Any, **kwargs: Any) -> None:
            from ray._private import services

            spawn = services.start_ray_process

            def note(*its_args: Any, **its_kwargs: Any) -> Any:
                with LOG_MONITOR.attempt():
                    script = _script_in(its_args[0] if its_args else its_kwargs["command"])
                    if not is_head:
                        self.log_monitor_script = script
                        return _NOT_STARTED
                return spawn(*its_args, **its_kwargs)

            with replaced(services, "start_ray_process", note):
                super().start_log_monitor(*args, **kwargs)
            for kind, started in list(getattr(self, "all_processes", {}).items()):
                if started == [_NOT_STARTED]:
                    del self.all_processes[kind]

    return Node if LOG_MONITOR.is_available() else base


def _script_in(command: list[str]) -> list[str]:
    if command[:2] != [sys.executable, "-u"] or not command[2].endswith(".py"):
        raise ValueError("the log monitor is no longer run as a plain script")
    return command[2:]
