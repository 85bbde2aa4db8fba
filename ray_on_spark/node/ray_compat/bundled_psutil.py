"""Executors have only Ray, which keeps a copy of psutil for itself."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any

from .features import UnsupportedRay
from .installation import ray_folder


@functools.cache
def import_psutil() -> Any:
    """The environment's own, or else the copy that Ray brings."""
    bundled = f"{ray_folder()}/thirdparty_files"
    sys.path.append(bundled)
    try:
        return importlib.import_module("psutil")
    except ModuleNotFoundError:
        raise UnsupportedRay(
            f"ray/thirdparty_files/psutil is missing, and {sys.executable} has no other psutil"
        ) from None
    finally:
        sys.path.remove(bundled)
