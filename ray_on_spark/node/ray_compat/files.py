"""Ray's undocumented files: the address file, the raylet's state dump, and spilled objects."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .features import OptionalFeature
from .installation import release
from .interfaces import SourceText

_SPILL_SETTING = "object_spilling_config"
_OWN_SPILL_FOLDERS_SINCE = (2, 55)
_ADDRESS_FILE_NAME = "ray_current_cluster"
ADDRESS_FILE = OptionalFeature(
    "a bare ray.init() in other processes, for a global cluster",
    SourceText("_[cp]*/utils.py", (f'"{_ADDRESS_FILE_NAME}"',)),  # in _common or _private
)
_A_QUEUE = re.compile(r"^(Dispatch|Grant) queue length: [1-9]", re.MULTILINE)


def current_cluster_file() -> Path:
    """Where a bare `ray.init()` in any process looks for a cluster's address."""
    root = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR"))
    return Path(root or "/tmp", "ray", _ADDRESS_FILE_NAME)


def has_queued_tasks(ray_logs: Path, since: float) -> bool:
    """Whether the raylet has tasks in its own queue, by a state dump written after `since`.

    As of Ray 2.61, the demand that the GCS reports leaves out tasks that are tied to one node. If
    Ray changes the dump, a parked worker with such tasks only gets its slots back later.
    """
    state = ray_logs / "debug_state.txt"
    with contextlib.suppress(OSError):
        if state.stat().st_mtime > since:
            return bool(_A_QUEUE.search(state.read_text(errors="replace")))
    return False


def spill_folders_in(config: dict[str, Any]) -> list[str]:
    """The local folders to which a raylet with this system config spills, if any."""
    spilling = json.loads(config.get(_SPILL_SETTING) or "{}")
    if spilling.get("type") != "filesystem":
        return []
    paths = spilling["params"]["directory_path"]
    return [paths] if isinstance(paths, str) else list(paths)


def with_own_spill_folder(base: Any) -> Any:
    """Makes each node spill into its own folder.

    Up to Ray 2.54, every raylet spills to the path that the GCS gives it, which is the head's.
    """

    class Node(base):
        def start_gcs_server(self) -> None:
            _withhold_default(self._config, self.get_session_dir_path())
            super().start_gcs_server()

        def start_raylet(self, *args: Any, **kwargs: Any) -> None:
            _use_own_folder(self._config, self.get_session_dir_path())
            super().start_raylet(*args, **kwargs)

    return Node if release() < _OWN_SPILL_FOLDERS_SINCE else base


def _withhold_default(config: dict[str, Any], session_folder: str) -> None:
    """Keeps the head's default folder out of the config that the GCS hands to raylets."""
    if spill_folders_in(config) == [session_folder]:
        del config[_SPILL_SETTING]


def _use_own_folder(config: dict[str, Any], session_folder: str) -> None:
    """A raylet takes from its environment any setting that the GCS does not give it."""
    if _SPILL_SETTING not in config and config.get("automatic_object_spilling_enabled", True):
        own = json.dumps({"type": "filesystem", "params": {"directory_path": session_folder}})
        config[_SPILL_SETTING] = os.environ.setdefault(f"RAY_{_SPILL_SETTING}", own)


def spilled_bytes(folders: Iterable[str], ray_node_id: str) -> int:
    """The total size of the objects that one node has on disk now."""
    total = 0
    for folder in folders:
        with contextlib.suppress(OSError):
            for file in os.scandir(Path(folder, f"ray_spilled_objects_{ray_node_id}")):
                with contextlib.suppress(OSError):  # freed meanwhile
                    total += file.stat().st_size
    return total
