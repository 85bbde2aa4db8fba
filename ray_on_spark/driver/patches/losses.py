"""Tells the user what this process does without, on a Ray that has changed."""

from __future__ import annotations

import logging

from ...node.ray_compat.features import warning_about
from .autoscaler_version import FRESH_AUTOSCALER_VERSION
from .client_sessions import CLIENT_SESSIONS
from .explanations import EXPLANATIONS
from .heads_raylet import HEADS_RAYLET
from .log_filters import FEWER_NOTICES
from .pools import POOLS
from .refusals import INTERRUPTION, NO_LOCAL_RAY, QUICK_EXIT
from .shutdown import DRIVER_ONLY_SHUTDOWN, SAFE_SHUTDOWN
from .spark_calls import SPARK_CALLS
from .state import DRIVER_STATE
from .storage import STORAGE

EXTRAS = (
    DRIVER_STATE,
    SAFE_SHUTDOWN,
    DRIVER_ONLY_SHUTDOWN,
    CLIENT_SESSIONS,
    INTERRUPTION,
    NO_LOCAL_RAY,
    QUICK_EXIT,
    EXPLANATIONS,
    FEWER_NOTICES,
    FRESH_AUTOSCALER_VERSION,
    HEADS_RAYLET,
    SPARK_CALLS,
    POOLS,
    STORAGE,
)


def warn_of_losses() -> None:
    """Call it once for each cluster, when `is_imported`."""
    if warning := warning_about(EXTRAS):
        logging.getLogger("ray_on_spark").warning("%s", warning)
