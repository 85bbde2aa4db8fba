"""Where a raylet's system config makes it spill."""

from __future__ import annotations

import json
import os
from typing import Any

_SETTING = "object_spilling_config"


def folders_in(config: dict[str, Any]) -> list[str]:
    """Of a raylet's system config. Nothing where it does not spill to a local disk."""
    spilling = json.loads(config.get(_SETTING) or "{}")
    if spilling.get("type") != "filesystem":
        return []
    paths = spilling["params"]["directory_path"]
    return [paths] if isinstance(paths, str) else list(paths)


def withhold_default(config: dict[str, Any], session_folder: str) -> None:
    """Up to Ray 2.54, every raylet spills to the path that the GCS has, though it is the head's."""
    if folders_in(config) == [session_folder]:
        del config[_SETTING]


def use_own_folder(config: dict[str, Any], session_folder: str) -> None:
    """A raylet reads from its environment what the GCS does not tell it."""
    if _SETTING not in config and config.get("automatic_object_spilling_enabled", True):
        own = json.dumps({"type": "filesystem", "params": {"directory_path": session_folder}})
        config[_SETTING] = os.environ.setdefault(f"RAY_{_SETTING}", own)
