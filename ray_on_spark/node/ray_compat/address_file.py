"""The file through which Ray's drivers find a cluster on their host."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from .features import OptionalFeature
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
