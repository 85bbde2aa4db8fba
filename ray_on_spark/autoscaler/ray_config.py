"""The config file and environment of Ray's autoscaler."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ..config.model import MAX_WORKERS
from ..errors import ConfigError
from ..node.spec import HEAD
from ..sizing.plan import ClusterPlan, NodeShape

# Before this release, autoscaler v2 cannot load an external provider.
_FIRST_RAY_WITH_V2 = (2, 47)
_UNUSED_COMMANDS = (
    "cluster_synced_files",
    "initialization_commands",
    "setup_commands",
    "head_setup_commands",
    "worker_setup_commands",
    "head_start_ray_commands",
    "worker_start_ray_commands",
)


def choose_autoscaler(asked: str | None, ray_release: tuple[int, ...]) -> str:
    """Returns "v1" or "v2": the user's choice, or else the newest that this Ray supports."""
    switch = os.environ.get("RAY_enable_autoscaler_v2")  # noqa: SIM112
    if asked is None and switch:
        asked = "v2" if switch.lower() in ("1", "true") else "v1"
    has_v2 = ray_release >= _FIRST_RAY_WITH_V2
    if asked == "v2" and not has_v2:
        raise ConfigError(
            "Autoscaler v2 needs Ray 2.47 or later here. Upgrade Ray, or pass autoscaler='v1'."
        )
    return asked or ("v2" if has_v2 else "v1")


def autoscaler_environment(version: str, metrics_port: int, most_workers: int) -> dict[str, str]:
    """Variables for the head. The user's own value of a tuning variable takes precedence."""
    tuning = {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "AUTOSCALER_MAX_LAUNCH_BATCH": "1000",
        "AUTOSCALER_MAX_CONCURRENT_LAUNCHES": "2000",
        "AUTOSCALER_METRIC_PORT": str(metrics_port),
        # A new worker may have to wait for its slots for as long as Spark is busy.
        "RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S": str(365 * 86400),
        # A dead raylet is noticed in 5 s, not 15. A silent one still gets five 10 s timeouts.
        "RAY_health_check_period_ms": "1000",
        # A parked worker resumes only once the GCS has seen the demand. The GCS asks every raylet
        # for it, so a larger cluster gets a longer period.
        "RAY_gcs_pull_resource_loads_period_milliseconds": str(
            min(max(20 * most_workers, 100), 1000)
        ),
    }
    chosen = {name: os.environ.get(name, value) for name, value in tuning.items()}
    return chosen | {"RAY_enable_autoscaler_v2": "1" if version == "v2" else "0"}


def autoscaler_config(
    name: str,
    plan: ClusterPlan,
    bounds: Mapping[str, tuple[int, int]],
    version: str,
    upscaling_speed: float | None,
    provider: Mapping[str, str],
) -> dict[str, Any]:
    """The contents of the config file, which the autoscaler reads again on every tick.

    `bounds` has each group's current minimum and maximum. Those in `plan` are the initial ones.
    """
    groups = plan.groups
    types = {HEAD: _node_type(plan.head, 0, 0)}
    for group_name, group in groups.items():
        types[group_name] = _node_type(group.shape, *bounds[group_name])
        if version == "v2":
            types[group_name]["idle_timeout_s"] = group.idle_timeout
    total = sum(maximum for _, maximum in bounds.values())
    return {
        "cluster_name": name,
        "provider": {
            "type": "external",
            "module": "ray_on_spark.autoscaler.provider.SparkNodeProvider",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "use_node_id_as_ip": True,
            **provider,
        },
        "head_node_type": HEAD,
        "available_node_types": types,
        "max_workers": total if plan.max_workers is None else plan.max_workers,
        "idle_timeout_minutes": max(group.idle_timeout for group in groups.values()) / 60,
        "upscaling_speed": upscaling_speed or MAX_WORKERS,
        "auth": {},
        "file_mounts": {},
        **{key: [] for key in _UNUSED_COMMANDS},
    }


def _node_type(shape: NodeShape, minimum: int, maximum: int) -> dict[str, Any]:
    return {
        "resources": shape.ray_resources(),
        "labels": shape.labels,
        "node_config": {},
        "min_workers": minimum,
        "max_workers": maximum,
    }
