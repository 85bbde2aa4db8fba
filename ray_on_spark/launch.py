"""`start_cluster`, `plan_cluster` and the process's one active cluster."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .cluster import RayCluster
from .config import ClusterConfig
from .config_sources import load_config
from .errors import StartupError
from .progress import Progress
from .runtime import ray_connection, startup
from .runtime.application import Application
from .runtime.runtime import DID_NOT_START, Runtime
from .sizing.plan import ClusterPlan

_active: RayCluster | None = None
_starting = threading.RLock()


def start_cluster(
    spark: Any = None,
    *,
    config: str | os.PathLike[str] | None = None,
    replace: bool = False,
    **settings: Any,
) -> RayCluster:
    """Start Ray in a Spark session, by default the active one, and wait for its minimum workers.

    The usual settings are `min_workers`, `max_workers`, `cpus`, `gpus`, `memory`,
    `object_store_memory`, `idle_timeout` and `groups`; docs/configuration.md has them all.
    `config` names a YAML file of them. A bare `ray.init()` then connects to the cluster.

    If this process has a cluster with the same settings, that one is returned. `replace` closes
    it and starts anew.
    """
    wanted = load_config(settings, config)
    with _starting:
        running = active_cluster()
        if running and replace:
            running.close()
        elif running:
            _require_same(running, spark, wanted)
            return running
        return launch(spark, wanted)


def plan_cluster(
    spark: Any = None, *, config: str | os.PathLike[str] | None = None, **settings: Any
) -> ClusterPlan:
    """What `start_cluster` would start with these arguments, and why. Runs one short Spark task."""
    wanted = load_config(settings, config)
    with Progress(wanted.progress) as progress:
        return Application(spark, wanted).plan(is_global=False, say=progress.update)


def active_cluster() -> RayCluster | None:
    """The cluster that this process started, if it is still running."""
    return None if _active is None or _active.is_shutdown else _active


def close_last_cluster() -> None:
    if _active:
        _active.close()


def launch(
    spark: Any,
    config: ClusterConfig,
    *,
    is_global: bool = False,
    vet: Callable[[ClusterPlan], None] = lambda plan: None,
    settle_for_fewer: bool = False,
    reword: Callable[[str], str] = str,
) -> RayCluster:
    global _active
    with _starting:
        _make_way()
        runtime = Runtime(spark, config, is_global, reword)
        try:
            startup.start(runtime, vet, settle_for_fewer)
            _active = cluster = RayCluster(runtime)
            runtime.platform.on_started(cluster)
        except BaseException:
            runtime.close(DID_NOT_START)
            ray_connection.stop_refusing()  # this exception tells of it
            raise
        return cluster


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Let another cluster be the active one, with the slots of this one, whose head stays."""
    global _active
    cluster = active_cluster()
    if cluster is None:
        yield
        return
    groups, was_connected = cluster.status().groups, ray_connection.is_connected()
    cluster._runtime.disconnect_ray()
    for group in groups:
        cluster.scale(0, group=group.name, force=True)
    _active = None
    try:
        yield
    finally:
        _active = cluster
        ray_connection.stop_refusing()
        for group in groups:
            cluster.adapt(minimum=group.min_workers, maximum=group.max_workers, group=group.name)
        if was_connected:
            import ray

            ray.init(cluster.address)
        least = sum(group.min_workers for group in groups)
        cluster.wait_for_workers(least, cluster._runtime.config.startup_timeout)


def _require_same(running: RayCluster, spark: Any, wanted: ClusterConfig) -> None:
    runtime = running._runtime
    changed = [name for name, value in wanted if value != getattr(runtime.config, name)]
    if spark is not None and spark is not runtime.spark:
        changed.append("spark")
    if changed:
        raise StartupError(
            f"This process already has the Ray cluster {running.name}, which differs in "
            f"{', '.join(changed)}. Pass replace=True to restart it with the new settings, or "
            "call active_cluster().close() first."
        )


def _make_way() -> None:
    if running := active_cluster():
        raise StartupError(
            f"This process already has the Ray cluster {running.name}. Close it first, with "
            "active_cluster().close() or shutdown_ray_cluster()."
        )
    close_last_cluster()  # waits for one that is closing by itself
    ray_connection.stop_refusing()
    if ray_connection.is_connected():
        raise StartupError(
            "This process is connected to another Ray cluster. Call ray.shutdown() first."
        )
