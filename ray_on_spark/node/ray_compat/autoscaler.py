"""The script that runs Ray's autoscaler.

Keeps autoscaler v2 from calling a request infeasible that only waits for a worker.
"""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .features import OptionalFeature
from .gcs import plain_request
from .installation import ray_folder
from .interfaces import Name, SourceText

_STATE = "ray.core.generated.autoscaler_pb2:AutoscalingState"
FEASIBILITY = OptionalFeature(
    "a filter on Ray's false warnings of infeasible tasks",
    SourceText(
        "autoscaler/v2/autoscaler.py", ("class Autoscaler:", "def update_autoscaling_state(")
    ),
    Name(f"{_STATE}.infeasible_resource_requests"),
    Name(f"{_STATE}.autoscaler_state_version"),
    Name(f"{_STATE}.last_seen_cluster_resource_state_version"),
)


def report_only_the_infeasible(can_run: Callable[[dict[str, Any]], bool]) -> None:
    def correct(state: Any) -> None:
        reported = state.infeasible_resource_requests
        kept = [it for it in reported if not can_run(plain_request(it, 1))]
        state.ClearField("infeasible_resource_requests")
        state.infeasible_resource_requests.extend(kept)
        # A restarted autoscaler counts from zero, and the GCS drops older versions.
        state.autoscaler_state_version = state.last_seen_cluster_resource_state_version

    if not FEASIBILITY.is_available():
        return
    from ray.autoscaler.v2 import autoscaler

    class Discerning(autoscaler.Autoscaler):
        def update_autoscaling_state(self, *args: Any, **kwargs: Any) -> Any:
            if state := super().update_autoscaling_state(*args, **kwargs):
                with FEASIBILITY.attempt():
                    correct(state)
            return state

    vars(autoscaler)["Autoscaler"] = Discerning


_SCRIPTS = {"v1": "autoscaler/_private/monitor.py", "v2": "autoscaler/v2/monitor.py"}
_OPTIONS = (
    "--gcs-address",
    "--autoscaling-config",
    "--logs-dir",
    "--monitor-ip",
    "--logging-rotate-bytes",
    "--logging-rotate-backup-count",
)


def interface_of(version: str) -> SourceText:
    return SourceText(_SCRIPTS[version], tuple(f'"{it}"' for it in _OPTIONS))


def autoscaler_script(version: str, node: Any, config: Path, logs: Path) -> list[str]:
    values = node.gcs_address, config, logs, node.node_ip_address, node.max_bytes, node.backup_count
    arguments = (f"{option}={value}" for option, value in zip(_OPTIONS, values, strict=True))
    return [f"{ray_folder()}/{_SCRIPTS[version]}", *arguments]


def run_autoscaler(script: list[str], can_run: Callable[[dict[str, Any]], bool]) -> None:
    """Under v2, a request that `can_run` some day is left out of the infeasible ones."""
    if script[0].endswith(_SCRIPTS["v2"]):
        report_only_the_infeasible(can_run)
    sys.argv = script
    runpy.run_path(script[0], run_name="__main__")
