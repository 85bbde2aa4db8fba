"""The active cluster: the one that this process started, of which there is one at a time."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.model import ClusterConfig
from ..errors import StartupError
from . import ray_compat
from .auth import variables
from .patches import closed_cluster
from .runtime import Runtime

if TYPE_CHECKING:
    from ..cluster import RayCluster


class Launched(NamedTuple):
    """A started cluster, as this package sees it and as the user does."""

    runtime: Runtime
    cluster: RayCluster


start_lock = threading.RLock()  # held for the whole of a start
_last: Launched | None = None  # it may have closed since


def activate(launched: Launched) -> None:
    global _last
    _last = launched


def running() -> Launched | None:
    last = _last
    return None if last is None or last.cluster.is_shutdown else last


def active_runtime() -> Runtime | None:
    return launched.runtime if (launched := running()) else None


def close_last_cluster() -> None:
    """Also waits for a cluster that is closing by itself."""
    if _last:
        _last.cluster.close()


def prepare_for_start() -> None:
    """Refuses a second cluster, and removes what an earlier one left in this process."""
    if runtime := active_runtime():
        raise StartupError(
            f"This process already has the Ray cluster {runtime.name}. Close it first, with "
            "active_cluster().close() or shutdown_ray_cluster()."
        )
    close_last_cluster()
    closed_cluster.stop_refusing()
    if ray_compat.is_connected():
        raise StartupError(
            "This process is connected to another Ray cluster. Call ray.shutdown() first."
        )
    variables.drop_adopted()


def require_same_settings(runtime: Runtime, spark: Any, wanted: ClusterConfig) -> None:
    changed = [name for name, value in wanted if value != getattr(runtime.config, name)]
    if spark is not None and spark is not runtime.spark:
        changed.append("spark")
    if changed:
        raise StartupError(
            f"This process already has the Ray cluster {runtime.name}, which differs in "
            f"{', '.join(changed)}. Pass replace=True to restart it with the new settings, or "
            "call active_cluster().close() first."
        )


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Lets another cluster be the active one for a while.

    The present one stops its workers, so that the other can have their slots, and keeps its head.
    """
    global _last
    if (launched := running()) is None:
        yield
        return
    runtime, cluster = launched
    groups, was_connected = cluster.status().groups, ray_compat.is_connected()
    runtime.disconnect_ray()
    for group in groups:
        cluster.scale(0, group=group.name, force=True)
    _last = None
    try:
        yield
    finally:
        _last = launched
        closed_cluster.stop_refusing()
        for group in groups:
            cluster.adapt(minimum=group.min_workers, maximum=group.max_workers, group=group.name)
        if was_connected:
            import ray

            ray.init(cluster.address)
        least = sum(group.min_workers for group in groups)
        cluster.wait_for_workers(least, runtime.config.startup_timeout)
