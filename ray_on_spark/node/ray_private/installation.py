"""The Ray that this Python has, found without importing it."""

from __future__ import annotations

import importlib
import importlib.util
from pathlib import Path


def ray_folder() -> Path | None:
    spec = importlib.util.find_spec("ray")
    return Path(spec.origin).parent if spec and spec.origin else None
