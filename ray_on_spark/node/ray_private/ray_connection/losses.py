"""Tells the user what this process does without, on a Ray that has changed."""

from __future__ import annotations

import logging

from ..kinds import warning_about
from .optional_autoscaler_version import FRESH_AUTOSCALER_VERSION
from .optional_client_sessions import CLIENT_SESSIONS
from .optional_explanations import EXPLANATIONS
from .optional_heads_raylet import HEADS_RAYLET
from .optional_hush import FEWER_NOTICES
from .optional_pools import POOLS
from .optional_refusals import INTERRUPTION, NO_LOCAL_RAY, QUICK_EXIT
from .optional_shutdown import DRIVER_ONLY_SHUTDOWN, SAFE_SHUTDOWN
from .optional_spark_calls import SPARK_CALLS
from .optional_state import DRIVER_STATE
from .optional_storage import STORAGE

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
