"""Reads and collects a node's logs."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path

from .folder import NodeFolder
from .spec import NodeSpec

# Eight tails, even with every byte escaped in JSON, fit in one request to the job server.
_TAIL_BYTES = 4096
_COLOUR = re.compile("\x1b\\[[0-9;]*m")
_TELLING_LOGS = (
    "gcs_server.out",
    "gcs_server.err",
    "dashboard_agent.log",
    "dashboard_agent.err",
    "runtime_env_agent.err",
    "raylet.out",
    "raylet.err",
)


def tail(path: Path, size: int = _TAIL_BYTES) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - size))
            return _COLOUR.sub("", file.read(size).decode(errors="replace")).strip()
    except OSError:
        return ""


def summary(folder: NodeFolder, lines: int = 100) -> str:
    """The ends of the logs that say why a node failed, the likeliest last."""
    sections = []
    for path in (*(folder.ray_logs / name for name in _TELLING_LOGS), folder.launch_log):
        if text := tail(path):
            sections += [f"--- {path.name}", *text.splitlines()[-lines:]]
    return "\n".join(sections)


def collect(folder: NodeFolder, spec: NodeSpec) -> str:
    """Copy the logs to `collect_log_to_path`. Returns what went wrong, if anything."""
    if not spec.collect_log_to_path or not folder.launch_log.exists():
        return ""
    cluster = Path(spec.collect_log_to_path, f"ray-on-spark-{spec.cluster_id}")
    try:
        cluster.mkdir(mode=0o700, parents=True, exist_ok=True)
        (cluster / spec.node_id).mkdir(exist_ok=True)
        # File by file: mounted object stores refuse the metadata that copytree sets.
        for path in (folder.launch_log, folder.events, *folder.ray_logs.rglob("*")):
            if path.is_file():
                base = folder.path if path.parent == folder.path else folder.ray_logs
                target = cluster / spec.node_id / path.relative_to(base)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)
    except OSError as error:
        return f"Its logs could not be copied to {cluster}: {error}"
    return ""
