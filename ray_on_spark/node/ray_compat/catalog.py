"""The interfaces that the head checks as it starts. Workers have the same release of Ray."""

from __future__ import annotations

from . import (
    dashboard_variables,
    fast_start,
    files,
    gcs,
    heads_raylet,
    lazy_dashboard,
    preforked_services,
    raylet,
    start_command,
    started_node,
    worker_patches,
)
from .autoscaler import EARLY_TICK, FEASIBILITY, interface_of
from .features import OptionalFeature
from .installation import release
from .interfaces import Interface


def needed(autoscaler: str) -> list[Interface]:
    """The members of Ray's node object and GCS client are checked later, once those exist."""
    return [
        start_command.COMMAND,
        started_node.NODE,
        *gcs.INTERFACES,
        interface_of(autoscaler),
    ]


def optional(autoscaler: str) -> list[OptionalFeature]:
    is_any_raylet_taken = release() < heads_raylet.PREFERS_THE_HEAD_SINCE
    return [
        start_command.LEAN_IMPORT,
        fast_start.GCS_WAIT,
        fast_start.AGENT_PORT,
        fast_start.LOG_MONITOR,
        fast_start.LATE_DASHBOARD,
        fast_start.LATE_CLIENT_SERVER,
        preforked_services.PREFORKED_SERVICES,
        lazy_dashboard.LAZY_DASHBOARD,
        EARLY_TICK,
        started_node.EARLY_ERRORS,
        dashboard_variables.SILENT_DASHBOARD,
        files.ADDRESS_FILE,
        raylet.RESERVATIONS,
        raylet.CREDIT,
        raylet.INVENTORY,
        worker_patches.STORE_UNMAPPING,
        worker_patches.TRAIN_LOOKUP,
        *([heads_raylet.CLIENT_SESSIONS] if is_any_raylet_taken else []),
        *([FEASIBILITY] if autoscaler == "v2" else []),
    ]
