"""What a head checks as it starts, for all nodes: they have the same release of Ray."""

from __future__ import annotations

from . import (
    address_file,
    agent_port,
    dashboard_variables,
    early_errors,
    fast_start,
    feasibility,
    gcs,
    gcs_wait,
    inventory,
    lean_import,
    log_monitor,
    reservations,
    shedding,
    start_command,
    started_node,
    train_lookup,
)
from . import autoscaler as needed_autoscaler
from .features import Extra
from .interfaces import Interface


def needed(autoscaler: str) -> list[Interface]:
    """The members of the node and of the GCS client are checked once there is one."""
    return [
        start_command.COMMAND,
        started_node.NODE,
        *gcs.INTERFACES,
        needed_autoscaler.interface_of(autoscaler),
    ]


def extras(autoscaler: str) -> list[Extra]:
    return [
        lean_import.LEAN_IMPORT,
        gcs_wait.GCS_WAIT,
        agent_port.AGENT_PORT,
        log_monitor.LOG_MONITOR,
        fast_start.LATE_DASHBOARD,
        fast_start.LATE_CLIENT_SERVER,
        early_errors.EARLY_ERRORS,
        dashboard_variables.SILENT_DASHBOARD,
        address_file.ADDRESS_FILE,
        reservations.RESERVATIONS,
        reservations.CREDIT,
        inventory.CENSUS,
        shedding.SHEDDING,
        train_lookup.TRAIN_LOOKUP,
        *([feasibility.FEASIBILITY] if autoscaler == "v2" else []),
    ]
