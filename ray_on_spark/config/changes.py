"""Checks the arguments of `adapt`, in the caller's process."""

from __future__ import annotations

from typing import Any

from ray_on_spark_server.wire import Adapt

from .model import ClusterConfig, WorkerGroup


def checked_changes(
    group: str | None,
    minimum: int | None,
    maximum: int | None,
    force: bool,
    ray_share: float | None,
    reserve_for_spark: int | None,
) -> Adapt:
    """Raises `ConfigError` for a value that the same setting would be refused for at the start."""
    bounds = WorkerGroup(min_workers=minimum, max_workers=maximum)
    given: dict[str, Any] = {"ray_share": ray_share, "reserve_for_spark": reserve_for_spark}
    sharing = ClusterConfig(**{name: it for name, it in given.items() if it is not None})
    return Adapt.model_construct(
        group=group,
        minimum=bounds.min_workers,
        maximum=bounds.max_workers,
        force=bool(force),
        ray_share=None if ray_share is None else sharing.ray_share,
        reserve_for_spark=None if reserve_for_spark is None else sharing.reserve_for_spark,
    )
