"""The patches that a cluster makes to Ray, PySpark and Py4J in the user's process.

A patch belongs here only if it prevents a wrong result, a hang or a dead process, or if a
documented program needs it. `patching` is the mechanism, and docs/patches.md lists them all.
"""

from __future__ import annotations

import functools

from ...node.ray_compat.import_hook import after_import
from .. import ray_compat
from . import closed_cluster, pools, ray_core, ray_data, spark, train
from .patching import Patch, warn_about

__all__ = ["closed_cluster", "pools", "ray_core", "ray_data", "spark", "train"]

# What this process does without if Ray's private interfaces have changed.
OPTIONAL_FEATURES = (
    ray_compat.DRIVER_STATE,
    ray_compat.DRIVER_ONLY_SHUTDOWN,
    ray_compat.CLIENT_SESSIONS,
    ray_compat.FRESH_AUTOSCALER_VERSION,
    closed_cluster.INTERRUPTION,
    closed_cluster.NO_LOCAL_RAY,
    closed_cluster.QUICK_EXIT,
    ray_core.HEADS_RAYLET,
    ray_core.SAFE_SHUTDOWN,
    ray_data.SPARK_CALLS,
    pools.POOLS,
    train.STORAGE,
)


def warning_of_missing_features() -> Patch:
    """Logs one warning for all that the installed Ray lacks, once the user has imported Ray."""
    warn_once = functools.cache(lambda _ray: warn_about(OPTIONAL_FEATURES))
    return after_import("ray", warn_once)
