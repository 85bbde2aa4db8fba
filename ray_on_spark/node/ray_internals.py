"""Every use of Ray's private interfaces, so that an upgrade breaks in one known place.

Importing this module does not import Ray.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
import runpy
import site
import subprocess
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import spilling
from .ports import wait_for_listener

_RPC_SECONDS = 5
# Other subcommands of `ray`. Its CLI does without them if they fail to import, and starts faster.
_UNUSED_SUBCOMMANDS = (
    "ray.util.state.state_cli",
    "ray.dashboard.modules.job.cli",
    "ray.serve.scripts",
)


def ray_folder() -> Path | None:
    spec = importlib.util.find_spec("ray")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def import_psutil() -> Any:
    """The environment's own, or else the copy that Ray brings."""
    bundled = f"{ray_folder()}/thirdparty_files"
    sys.path.append(bundled)
    try:
        return importlib.import_module("psutil")
    finally:
        sys.path.remove(bundled)


def current_cluster_file() -> Path:
    """Where a bare `ray.init()` in any process looks for a cluster's address."""
    root = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR"))
    return Path(root or "/tmp", "ray", "ray_current_cluster")


def forget_autoscaler_version() -> None:
    """Ray keeps its first cluster's, and would send `request_resources` to the wrong one."""
    if utils := sys.modules.get("ray.autoscaler.v2.utils"):
        vars(utils)["cached_is_autoscaler_v2"] = None


def silent_dashboard(home: Path) -> dict[str, str]:
    """Variables for a dashboard that contacts nothing.

    Even with usage statistics off, it asks the cloud metadata addresses where it runs unless HOME
    has a cluster config, and then tells Ray's usage server that statistics are off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(home),
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
    }


class StartCommand:
    """`ray start`, run in this process."""

    def __init__(self) -> None:
        sys.modules.update(dict.fromkeys(_UNUSED_SUBCOMMANDS))  # type: ignore[arg-type]
        from ray.scripts.scripts import start

        for name in _UNUSED_SUBCOMMANDS:
            del sys.modules[name]
        self._command = start
        named = [
            (spelling.lstrip("-").replace("-", "_"), option)
            for option in start.params
            for spelling in option.opts
        ]
        self.options = {name for name, _ in named}
        self.flags = {name for name, option in named if option.is_flag}

    def problem_with(self, arguments: list[str]) -> str | None:
        import click

        try:
            self._command.make_context("ray start", list(arguments))
        except click.ClickException as error:
            return error.format_message()
        return None

    def run(self, arguments: list[str], temp_dir: str) -> StartedNode:
        import ray._private.node

        ray._private.node.Node = quick = _quick_node_class(temp_dir)
        # JSON is the one form of --labels that every supported release reads.
        warnings.filterwarnings("ignore", "passing node labels", DeprecationWarning)
        self._command.main(arguments, "ray start", standalone_mode=False)
        return StartedNode(quick.instance)


def _quick_node_class(temp_dir: str) -> Any:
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
                spilling.withhold_default(self._config, self.get_session_dir_path())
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
            spilling.use_own_folder(self._config, self.get_session_dir_path())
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
        self.spill_folders = spilling.folders_in(node._config)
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


def run_autoscaler(script: list[str], can_run: Callable[[dict[str, Any]], bool]) -> None:
    """Under v2, a request that `can_run` some day is left out of the infeasible ones."""
    if Path(script[0]).parent.name == "v2":
        from ray.autoscaler.v2 import autoscaler

        class Discerning(autoscaler.Autoscaler):
            def update_autoscaling_state(self) -> Any:
                if state := super().update_autoscaling_state():
                    reported = state.infeasible_resource_requests
                    kept = [it for it in reported if not can_run(_request(it, 1))]
                    state.ClearField("infeasible_resource_requests")
                    state.infeasible_resource_requests.extend(kept)
                    # A restarted autoscaler counts from zero, and the GCS drops older versions.
                    state.autoscaler_state_version = state.last_seen_cluster_resource_state_version
                return state

        vars(autoscaler)["Autoscaler"] = Discerning
    sys.argv = script
    runpy.run_path(script[0], run_name="__main__")


class Gcs:
    def __init__(self, address: str) -> None:
        from ray._raylet import GcsClient
        from ray.core.generated import autoscaler_pb2

        self._client = GcsClient(address=address)
        self._messages = autoscaler_pb2

    def has_nodes(self) -> bool:
        return bool(self._client.get_all_node_info(timeout=_RPC_SECONDS))

    def load(self, autoscaler: str) -> dict[str, Any]:
        """Usage and demand, as plain values. The same under either autoscaler."""
        state = self._messages.GetClusterResourceStateReply.FromString(
            self._client.get_cluster_resource_state(timeout_s=_RPC_SECONDS)
        ).cluster_resource_state
        status = self._messages.NodeStatus
        return {
            "nodes": {
                node.node_id.hex(): {
                    "total": dict(node.total_resources),
                    "available": dict(node.available_resources),
                    "idle_seconds": node.idle_duration_ms / 1000,
                    "labels": dict(getattr(node, "labels", {})),
                }
                for node in state.node_states
                if node.status != status.DEAD
            },
            "requests": [_request(it.request, it.count) for it in state.pending_resource_requests],
            "placement_groups": [
                {
                    # Ray writes "<id>:<strategy>|<state>".
                    "strategy": gang.details.partition(":")[2].partition("|")[0],
                    "bundles": [_request(bundle, 1) for bundle in _bundles(gang)],
                }
                for gang in state.pending_gang_resource_requests
            ],
            "constraints": self._constraints(state, autoscaler),
        }

    def _constraints(self, state: Any, autoscaler: str) -> list[dict[str, Any]]:
        if autoscaler == "v1":
            text = self._client.internal_kv_get(b"autoscaler_resource_request", None, _RPC_SECONDS)
            bundles = json.loads(text or "[]")
            return [{"resources": it, "count": 1, "labels": []} for it in bundles if it]
        return [
            _request(it.request, it.count)
            for constraint in state.cluster_resource_constraints
            for it in getattr(constraint, "resource_requests", None)
            or getattr(constraint, "min_bundles", ())
        ]

    def drain(self, ray_node_id: str, only_if_idle: bool, why: str) -> bool:
        """The raylet takes no more work and exits once idle. It refuses `only_if_idle` if busy."""
        reason = "IDLE_TERMINATION" if only_if_idle else "PREEMPTION"
        code = self._messages.DrainNodeReason.Value(f"DRAIN_NODE_REASON_{reason}")
        accepted, _ = self._client.drain_node(ray_node_id, code, why, 0)
        return bool(accepted)

    def deaths(self) -> dict[str, tuple[str, str]]:
        """Ray's reason and message for each node that it holds dead, by our id of the node."""
        return {
            info.instance_id: (
                info.death_info.Reason.Name(info.death_info.reason),
                info.death_info.reason_message,
            )
            for info in self._client.get_all_node_info(timeout=_RPC_SECONDS).values()
            if info.state == info.DEAD
        }


def _bundles(gang: Any) -> Any:
    selectors = getattr(gang, "bundle_selectors", None)
    return selectors[0].resource_requests if selectors else gang.requests


def _request(request: Any, count: int) -> dict[str, Any]:
    selectors = getattr(request, "label_selectors", None)
    return {
        "resources": dict(request.resources_bundle),
        "count": count,
        "labels": [
            {
                "key": constraint.label_key,
                "values": sorted(constraint.label_values),
                "negated": constraint.operator == 2,  # LABEL_OPERATOR_NOT_IN
            }
            for constraint in (selectors[0].label_constraints if selectors else ())
        ],
    }
