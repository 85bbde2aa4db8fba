"""Facts about the installed Ray, found without importing it, and the releases that we test."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from ..host import ray_version

OLDEST_TESTED = (2, 37)
NEWEST_TESTED = (2, 61)


class UnsupportedRay(Exception):
    """The installed Ray lacks a needed interface. Each argument names one."""

    def __init__(self, *found: str) -> None:
        super().__init__(
            f"Ray {ray_version()} lacks what ray-on-spark needs: {'; '.join(found)}. {advice()}"
        )


def ray_folder() -> Path | None:
    spec = importlib.util.find_spec("ray")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def release() -> tuple[int, ...]:
    """The major and minor version, such as (2, 61)."""
    return tuple(map(int, re.findall(r"\d+", ray_version() or "")[:2]))


def is_tested() -> bool:
    return OLDEST_TESTED <= release() <= NEWEST_TESTED


def advice() -> str:
    """What to tell a user whose Ray lacks an interface."""
    oldest, newest = ("{}.{}".format(*it) for it in (OLDEST_TESTED, NEWEST_TESTED))
    return (
        f"ray-on-spark is tested with Ray {oldest} to {newest}. Upgrade ray-on-spark, or install "
        f"one of those on the driver and the executors: pip install 'ray[default]=={newest}.*'"
    )


@functools.cache
def import_psutil() -> Any:
    """Imports the environment's psutil, or else Ray's own copy: an executor may have only Ray."""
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
