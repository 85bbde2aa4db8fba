"""The object in which `ray start` keeps a node's processes."""

from __future__ import annotations

import functools
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..ports import wait_for_listener
from . import needed_spilling
from .installation import ray_folder


def quick_node_class(temp_dir: str) -> Any:
    """Ray's node, without the waits and processes that the first task can do without."""
    import ray
    from ray import _raylet
    from ray._private import node, services

    spawn = services.start_ray_process

    def spawn_audibly(*args: Any, **kwargs: Any) -> Any:
        # Ray discards what a process says before it opens its own log, such as a failed import.
        if kwargs.get("stderr_file") == subprocess.DEVNULL:
            kwargs["stderr_file"] = sys.stderr
        return spawn(*args, **kwargs)

    services.start_ray_process = spawn_audibly

    class QuickNode(node.Node):
        instance: Any = None

        def __init__(self, ray_params: Any, *args: Any, **kwargs: Any) -> None:
            QuickNode.instance = self
            self.deferred: dict[str, Callable[[], None]] = {}
            self.log_monitor_command: list[str] = []
            ray_params.temp_dir = temp_dir  # older releases drop the option on workers
            super().__init__(ray_params, *args, **kwargs)

        def _init_gcs_client(self) -> None:
            # A first try that comes too soon costs a sleep of one second.
            host, _, port = self.gcs_address.rpartition(":")
            wait_for_listener(host.strip("[]"), int(port), timeout=5)
            super()._init_gcs_client()

        def start_gcs_server(self) -> None:
            if tuple(map(int, ray.__version__.split(".")[:2])) < (2, 55):
                needed_spilling.withhold_default(self._config, self.get_session_dir_path())
            super().start_gcs_server()

        def start_raylet(self, *args: Any, **kwargs: Any) -> None:
            # The raylet would wait for its agent to start and tell it this, which is known.
            if hasattr(_raylet, "DASHBOARD_AGENT_LISTEN_PORT_NAME"):
                _raylet.persist_port(
                    self.get_session_dir_path(),
                    self.node_id,
                    _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME,
                    self._ray_params.dashboard_agent_listen_port,
                )
            needed_spilling.use_own_folder(self._config, self.get_session_dir_path())
            super().start_raylet(*args, **kwargs)

        def start_log_monitor(self) -> None:
            if self.head:
                super().start_log_monitor()
                return

            # On a worker this process becomes the monitor, which saves importing Ray once more.
            def note(command: list[str], *_: Any, **__: Any) -> None:
                self.log_monitor_command = command

            services.start_ray_process = note
            super().start_log_monitor()
            services.start_ray_process = spawn_audibly
            del self.all_processes["log_monitor"]

        def start_ray_client_server(self) -> None:
            self.deferred["client server"] = super().start_ray_client_server

        def start_api_server(self, **kwargs: Any) -> None:
            self.deferred["dashboard"] = functools.partial(super().start_api_server, **kwargs)
            self._webui_url = ""
            if kwargs["include_dashboard"]:
                params = self._ray_params
                local = params.dashboard_host == "127.0.0.1"
                host = params.dashboard_host if local else self._node_ip_address
                self._webui_url = f"{host}:{params.dashboard_port}"
            self.get_gcs_client().internal_kv_put(
                b"webui:url", self._webui_url.encode(), True, b"dashboard"
            )

    return QuickNode


class StartedNode:
    def __init__(self, node: Any) -> None:
        self._node = node
        self.deferred: dict[str, Callable[[], None]] = node.deferred
        self.ray_node_id: str = node.node_id
        self.gcs_address: str = node.gcs_address
        self.spill_folders = needed_spilling.folders_in(node._config)
        self.needs_log_monitor = bool(node.log_monitor_command)
        self.vital_pids = {
            name: node.all_processes[kind][0].process.pid
            for name, kind in (("GCS", "gcs_server"), ("raylet", "raylet"))
            if kind in node.all_processes
        }

    def dead_services(self) -> dict[str, tuple[str, int]]:
        """Of the head: each one's name, with that of its logs and its exit code."""
        kinds = {"dashboard": "dashboard", "log monitor": "log_monitor"}
        kinds["client server"] = "ray_client_server"
        return {
            name: (kind, code)
            for name, kind in kinds.items()
            for started in self._node.all_processes.get(kind, ())
            if (code := started.process.poll()) is not None
        }

    def become_log_monitor(self) -> None:
        if command := self._node.log_monitor_command:
            sys.argv = command[command.index("-u") + 1 :]
            runpy.run_path(sys.argv[0], run_name="__main__")

    def autoscaler_script(self, version: str, config: Path, logs: Path) -> list[str]:
        script = f"{ray_folder()}/autoscaler/{'v2' if version == 'v2' else '_private'}/monitor.py"
        return [
            script,
            f"--gcs-address={self.gcs_address}",
            f"--autoscaling-config={config}",
            f"--logs-dir={logs}",
            f"--monitor-ip={self._node.node_ip_address}",
            f"--logging-rotate-bytes={self._node.max_bytes}",
            f"--logging-rotate-backup-count={self._node.backup_count}",
        ]
