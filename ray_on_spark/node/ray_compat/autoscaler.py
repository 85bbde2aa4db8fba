"""The script that runs Ray's autoscaler."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .feasibility import report_only_the_infeasible
from .installation import ray_folder
from .interfaces import Wording

_SCRIPTS = {"v1": "autoscaler/_private/monitor.py", "v2": "autoscaler/v2/monitor.py"}
_OPTIONS = (
    "--gcs-address",
    "--autoscaling-config",
    "--logs-dir",
    "--monitor-ip",
    "--logging-rotate-bytes",
    "--logging-rotate-backup-count",
)


def interface_of(version: str) -> Wording:
    return Wording(_SCRIPTS[version], tuple(f'"{it}"' for it in _OPTIONS))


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
