"""Captures the node object that `ray start` creates, and reads the node's processes from it."""

from __future__ import annotations

import functools
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .autoscaler import autoscaler_script
from .features import OptionalFeature, require
from .files import spill_folders_in
from .installation import UnsupportedRay
from .interfaces import Name

EARLY_ERRORS = OptionalFeature(
    "the errors of processes that die as they start",
    Name("ray._private.services:start_ray_process", parameters=("stderr_file",)),
)
NODE = Name("ray._private.node:Node", parameters=("ray_params",))
# The raylet starts Ray's two agents, and gets each one's command line in one of these options.
AGENT_OPTIONS = ("--runtime_env_agent_command", "--dashboard_agent_command")
_MEMBERS = ("node_id", "gcs_address", "all_processes", "_config")
_MEMBERS_OF_A_HEAD = ("node_ip_address", "max_bytes", "backup_count")


def recording_node_class(temp_dir: str, made: list[Any]) -> Any:
    """A subclass of Ray's node class whose instance adds itself to `made`.

    The shortcuts of `fast_start.py` put what they postpone in `deferred` and `log_monitor_script`.
    """
    from ray._private import node

    class Node(node.Node):
        def __init__(self, ray_params: Any, *args: Any, **kwargs: Any) -> None:
            made.append(self)
            self.deferred: dict[str, Callable[[], None]] = {}
            self.log_monitor_script: list[str] = []
            # On workers, Ray 2.37 and 2.47 ignore --temp-dir. That was fixed in
            # https://github.com/ray-project/ray/pull/57735.
            ray_params.temp_dir = temp_dir
            super().__init__(ray_params, *args, **kwargs)

    return Node


class StartedNode:
    """What the boot process needs to know about a node that `ray start` has started.

    `deferred` has, by name, a function to start each service that was postponed.
    """

    def __init__(self, node: Any, is_head: bool) -> None:
        members = _MEMBERS + (_MEMBERS_OF_A_HEAD if is_head else ())
        require(Name(f"{NODE.path}.{it}", of=node) for it in members)
        self._node = node
        self.deferred: dict[str, Callable[[], None]] = node.deferred
        self.ray_node_id: str = node.node_id
        self.gcs_address: str = node.gcs_address
        self.spill_folders = spill_folders_in(node._config)
        self.needs_log_monitor = bool(node.log_monitor_script)
        self.vital_pids = {"GCS": self._pid_of("gcs_server")} if is_head else {}
        self.vital_pids["raylet"] = self._pid_of("raylet")

    def dead_services(self) -> dict[str, tuple[str, int]]:
        """The head's services that have exited: by name, the stem of its logs and its exit code."""
        kinds = {"dashboard": "dashboard", "log monitor": "log_monitor"}
        kinds["client server"] = "ray_client_server"
        return {
            name: (kind, code)
            for name, kind in kinds.items()
            for started in self._node.all_processes.get(kind, ())
            if (code := started.process.poll()) is not None
        }

    def ip_address(self) -> str:
        """Of a head. Ray replaces a loopback address with the host's own, if it has one."""
        return str(self._node.node_ip_address)

    def gcs_client(self) -> Any:
        return self._node.get_gcs_client()

    def become_log_monitor(self) -> None:
        """Runs Ray's log monitor in this process, unless Ray has started its own."""
        if script := self._node.log_monitor_script:
            sys.argv = script
            runpy.run_path(script[0], run_name="__main__")

    def autoscaler_script(self, version: str, config: Path, logs: Path) -> list[str]:
        return autoscaler_script(version, self._node, config, logs)

    def _pid_of(self, kind: str) -> int:
        try:
            return int(self._node.all_processes[kind][0].process.pid)
        except (AttributeError, LookupError, TypeError):
            member = f"ray._private.node.Node.all_processes[{kind!r}][0].process"
            raise UnsupportedRay(f"{member} is missing") from None


def keep_early_errors() -> None:
    """Keeps what Ray's processes print before they open their logs, such as a failed import.

    As of Ray 2.61, that output goes to /dev/null.
    """
    if not EARLY_ERRORS.is_available():
        return
    from ray._private import services

    spawn = services.start_ray_process

    @functools.wraps(spawn)
    def spawn_with_stderr(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("stderr_file") == subprocess.DEVNULL:
            kwargs["stderr_file"] = sys.stderr
        return spawn(*args, **kwargs)

    services.start_ray_process = spawn_with_stderr
