"""Runs the script of Ray's autoscaler ourselves, so that it can be restarted and corrected.

As of Ray 2.61, autoscaler v2 reports a request as infeasible even if it only waits for a cluster
at its maximum, or for a busy or parked worker. Ray then warns the user that it can never run.

The GCS may still print that warning at random, because it decides by a variable that has gone out
of scope. That came with https://github.com/ray-project/ray/pull/51364, and was seen in Ray 2.61.
"""

from __future__ import annotations

import runpy
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .features import OptionalFeature
from .gcs import plain_request
from .installation import ray_folder
from .interfaces import Name, SourceText
from .patching import replaced

_SCRIPTS = {"v1": "autoscaler/_private/monitor.py", "v2": "autoscaler/v2/monitor.py"}
_OPTIONS = (
    "--gcs-address",
    "--autoscaling-config",
    "--logs-dir",
    "--monitor-ip",
    "--logging-rotate-bytes",
    "--logging-rotate-backup-count",
)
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
EARLY_TICK = OptionalFeature(
    "a first worker without a wait for the autoscaler's next tick",
    *(SourceText(it, ("time.sleep(AUTOSCALER_UPDATE_INTERVAL_S)",)) for it in _SCRIPTS.values()),
    Name("ray.autoscaler._private.constants:AUTOSCALER_UPDATE_INTERVAL_S"),
)


def interface_of(version: str) -> SourceText:
    """The options that the script of autoscaler `version`, "v1" or "v2", must have."""
    return SourceText(_SCRIPTS[version], tuple(f'"{it}"' for it in _OPTIONS))


def autoscaler_script(version: str, node: Any, config: Path, logs: Path) -> list[str]:
    """The script's path and arguments. `node` is Ray's node object of the head."""
    values = node.gcs_address, config, logs, node.node_ip_address, node.max_bytes, node.backup_count
    arguments = (f"{option}={value}" for option, value in zip(_OPTIONS, values, strict=True))
    return [f"{ray_folder()}/{_SCRIPTS[version]}", *arguments]


def run_autoscaler(
    script: list[str], can_run: Callable[[dict[str, Any]], bool], wait: Callable[[float], None]
) -> None:
    """Runs `script` in this process. A request that `can_run` is not reported as infeasible.

    Between two ticks it calls `wait` with their interval, instead of sleeping.
    """
    if script[0].endswith(_SCRIPTS["v2"]):
        _correct_infeasible_requests(can_run)
    sys.argv = script
    with replaced(time, "sleep", _sleep_with(wait)):
        runpy.run_path(script[0], run_name="__main__")


def _sleep_with(wait: Callable[[float], None]) -> Callable[[float], None]:
    usual = time.sleep
    if not EARLY_TICK.is_available():
        return usual
    from ray.autoscaler._private.constants import AUTOSCALER_UPDATE_INTERVAL_S

    def sleep(seconds: float) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        (wait if is_main and seconds == AUTOSCALER_UPDATE_INTERVAL_S else usual)(seconds)

    return sleep


def _correct_infeasible_requests(can_run: Callable[[dict[str, Any]], bool]) -> None:
    def correct(state: Any) -> None:
        reported = state.infeasible_resource_requests
        kept = [it for it in reported if not can_run(plain_request(it, 1))]
        state.ClearField("infeasible_resource_requests")
        state.infeasible_resource_requests.extend(kept)
        # A restarted autoscaler counts its versions from zero, and the GCS would ignore those.
        state.autoscaler_state_version = state.last_seen_cluster_resource_state_version

    if not FEASIBILITY.is_available():
        return
    from ray.autoscaler.v2 import autoscaler

    class Autoscaler(autoscaler.Autoscaler):
        def update_autoscaling_state(self, *args: Any, **kwargs: Any) -> Any:
            if state := super().update_autoscaling_state(*args, **kwargs):
                with FEASIBILITY.attempt():
                    correct(state)
            return state

    vars(autoscaler)["Autoscaler"] = Autoscaler
