"""The Ray that this Python has, found without importing it, and the releases that we test."""

from __future__ import annotations

import functools
import importlib.util
import re
from pathlib import Path

from ..host import ray_version

OLDEST_TESTED = (2, 37)
NEWEST_TESTED = (2, 61)


def ray_folder() -> Path | None:
    spec = importlib.util.find_spec("ray")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ray_version() or "")[:2]))


def advice() -> str:
    """For a user whose Ray lacks something."""
    oldest, newest = ("{}.{}".format(*it) for it in (OLDEST_TESTED, NEWEST_TESTED))
    return (
        f"ray-on-spark is tested with Ray {oldest} to {newest}. Upgrade ray-on-spark, or install "
        f"one of those on the driver and the executors: pip install 'ray[default]=={newest}.*'"
    )
