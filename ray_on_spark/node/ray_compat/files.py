"""How many bytes of a node's objects are on disk because its store was full.

Where a raylet's system config makes it spill.

The file through which Ray's drivers find a cluster on their host.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .features import OptionalFeature
from .installation import release
from .interfaces import SourceText

_FILE = "ray_current_cluster"
ADDRESS_FILE = OptionalFeature(
    "a bare ray.init() in other processes, for a global cluster",
    SourceText("_[cp]*/utils.py", (f'"{_FILE}"',)),  # in _common or _private
)


def current_cluster_file() -> Path:
    """Where a bare `ray.init()` in any process looks for a cluster's address."""
    root = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR"))
    return Path(root or "/tmp", "ray", _FILE)


_SETTING = "object_spilling_config"
_OWN_FOLDERS_SINCE = (2, 55)


def folders_in(config: dict[str, Any]) -> list[str]:
    """Of a raylet's system config. Nothing where it does not spill to a local disk."""
    spilling = json.loads(config.get(_SETTING) or "{}")
    if spilling.get("type") != "filesystem":
        return []
    paths = spilling["params"]["directory_path"]
    return [paths] if isinstance(paths, str) else list(paths)


def with_own_spill_folder(base: Any) -> Any:
    class Node(base):
        def start_gcs_server(self) -> None:
            _withhold_default(self._config, self.get_session_dir_path())
            super().start_gcs_server()

        def start_raylet(self, *args: Any, **kwargs: Any) -> None:
            _use_own_folder(self._config, self.get_session_dir_path())
            super().start_raylet(*args, **kwargs)

    return Node if release() < _OWN_FOLDERS_SINCE else base


def _withhold_default(config: dict[str, Any], session_folder: str) -> None:
    """Up to Ray 2.54, every raylet spills to the path that the GCS has, though it is the head's."""
    if folders_in(config) == [session_folder]:
        del config[_SETTING]


def _use_own_folder(config: dict[str, Any], session_folder: str) -> None:
    """A raylet reads from its environment what the GCS does not tell it."""
    if _SETTING not in config and config.get("automatic_object_spilling_enabled", True):
        own = json.dumps({"type": "filesystem", "params": {"directory_path": session_folder}})
        config[_SETTING] = os.environ.setdefault(f"RAY_{_SETTING}", own)


def spilled_bytes(folders: Iterable[str], ray_node_id: str) -> int:
    total = 0
    for folder in folders:
        with contextlib.suppress(OSError):
            for file in os.scandir(Path(folder, f"ray_spilled_objects_{ray_node_id}")):
                with contextlib.suppress(OSError):  # freed meanwhile
                    total += file.stat().st_size
    return total
