"""Functions that the doctor runs on executors and Ray nodes.

They are pickled by value for hosts that lack this package, so they use nothing else of it.
"""

from __future__ import annotations

import contextlib
import json
import os
import platform
import socket
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

# Every process of the doctor's cluster has this variable, with the id of the run.
RUN_VARIABLE = "RAY_ON_SPARK_DOCTOR_RUN"
_SECONDS_TO_EXIT = 10.0


def versions(task_facts: object = None) -> str:
    """This host's versions as JSON, with null for what is not installed."""
    import pyspark

    def installed(name: str) -> str | None:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name.lower())
        return None

    found = {"Python": platform.python_version(), "Ray": installed("Ray")}
    found["PySpark"] = pyspark.__version__  # Spark's own copy has no metadata
    found |= {name: installed(name) for name in ("pandas", "PyArrow", "NumPy")}
    return json.dumps({"host": socket.gethostname(), "python": sys.executable, "versions": found})


def hold_slot(seconds: float, task_facts: object) -> str:
    time.sleep(seconds)
    return ""


def variable(name: str) -> str | None:
    return os.environ.get(name)


def where_this_task_runs(folder_variable: str) -> dict[str, Any]:
    import ray

    return {
        "ray_node_id": ray.get_runtime_context().get_node_id(),
        "folder": os.path.realpath(os.environ[folder_variable]),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
    }


def agent_port(run_id: str, ray_node_id: str) -> int | None:
    """The dashboard agent's port of a node on this host, from its raylet's command line.

    This is for the releases whose `ray.nodes()` has no `DashboardAgentListenPort`, such as 2.37.
    """
    for _, words in _processes_of(run_id):
        if f"--node_id={ray_node_id}" in words:
            for word in words:
                if word.startswith("--listen-port="):
                    return int(word.partition("=")[2])
    return None


def remains(run_id: str, folders: list[str], task_facts: object = None) -> str:
    """As JSON: the run's processes on this host, and those of its folders that exist here."""
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while True:
        left = [f"folder {it}" for it in folders if os.path.lexists(it)]
        # Only the program's name, since its arguments may hold secrets.
        left += [f"process {pid} ({Path(words[0]).name})" for pid, words in _processes_of(run_id)]
        if not left or time.monotonic() > deadline:
            return json.dumps({"host": socket.gethostname(), "left": left})
        time.sleep(0.2)


def _processes_of(run_id: str) -> Iterator[tuple[str, list[str]]]:
    mark = f"{RUN_VARIABLE}={run_id}".encode()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "environ").read_bytes().split(b"\0"):
                line = (folder / "cmdline").read_text(errors="replace")
                yield folder.name, line.replace("\0", " ").split() or ["ending"]
