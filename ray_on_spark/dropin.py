"""The functions of `ray.util.spark`, with the same signatures."""

from __future__ import annotations

import functools
import os
import re
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .cluster import RayCluster
from .config import SMALLEST_OBJECT_STORE, ClusterConfig, refuse_unknown
from .errors import ClusterClosedError, ConfigError
from .launch import close_last_cluster, launch
from .sizing.plan import ClusterPlan
from .units import GIB, format_size

MAX_NUM_WORKER_NODES = -1

_SECONDS_WITHOUT_PROGRESS = 120
_GLOBAL_CLIENT_PORT = 10001
_SETTINGS = {
    "max_worker_nodes": "max_workers",
    "min_worker_nodes": "min_workers",
    "num_cpus_worker_node": "cpus",
    "num_gpus_worker_node": "gpus",
    "memory_worker_node": "memory",
    "object_store_memory_worker_node": "object_store_memory",
    "num_cpus_head_node": "head_cpus",
    "num_gpus_head_node": "head_gpus",
    "memory_head_node": "head_memory",
    "object_store_memory_head_node": "head_object_store_memory",
    "ray_temp_root_dir": "temp_root",
    "collect_log_to_path": "collect_log_to_path",
    "autoscale_upscaling_speed": "upscaling_speed",
}
_DEPRECATED = {
    "num_cpus_per_node": "num_cpus_worker_node",
    "num_gpus_per_node": "num_gpus_worker_node",
    "object_store_memory_per_node": "object_store_memory_worker_node",
}


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _refusing_removed(setup: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Comes before Python's own check, which would only say that an argument is missing."""

    @functools.wraps(setup)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        removed = [name for name in ("num_worker_nodes", "autoscale") if name in kwargs]
        if not removed:
            return setup(*args, **kwargs)
        fixed = {"max_worker_nodes": kwargs.get("num_worker_nodes")}
        if kwargs.get("autoscale"):
            fixed["min_worker_nodes"] = 0
        fixed |= {name: value for name, value in kwargs.items() if name not in removed}
        call = ", ".join(
            f"{name}={'...' if isinstance(value, dict) else repr(value)}"
            for name, value in fixed.items()
        )
        raise ConfigError(f"Ray removed {' and '.join(removed)}. Call {setup.__name__}({call}).")

    return checked


@_refusing_removed
def setup_ray_cluster(
    *,
    max_worker_nodes: int,
    min_worker_nodes: int | None = None,
    num_cpus_worker_node: int | None = None,
    num_cpus_head_node: int | None = None,
    num_gpus_worker_node: int | None = None,
    num_gpus_head_node: int | None = None,
    memory_worker_node: int | None = None,
    memory_head_node: int | None = None,
    object_store_memory_worker_node: int | None = None,
    object_store_memory_head_node: int | None = None,
    head_node_options: dict[str, Any] | None = None,
    worker_node_options: dict[str, Any] | None = None,
    ray_temp_root_dir: str | None = None,
    strict_mode: bool = False,
    collect_log_to_path: str | None = None,
    autoscale_upscaling_speed: float | None = None,
    autoscale_idle_timeout_minutes: float | None = 1.0,
    **kwargs: Any,
) -> tuple[str, str]:
    """Start Ray in the active Spark session. Returns its address and its `ray://` address."""
    arguments = dict(locals())
    _apply_deprecated(arguments, arguments.pop("kwargs"))
    return _addresses(_setup(arguments, is_global=False))


@_refusing_removed
def setup_global_ray_cluster(
    *,
    max_worker_nodes: int,
    is_blocking: bool = True,
    min_worker_nodes: int | None = None,
    num_cpus_worker_node: int | None = None,
    num_cpus_head_node: int | None = None,
    num_gpus_worker_node: int | None = None,
    num_gpus_head_node: int | None = None,
    memory_worker_node: int | None = None,
    memory_head_node: int | None = None,
    object_store_memory_worker_node: int | None = None,
    object_store_memory_head_node: int | None = None,
    head_node_options: dict[str, Any] | None = None,
    worker_node_options: dict[str, Any] | None = None,
    strict_mode: bool = False,
    collect_log_to_path: str | None = None,
    autoscale_upscaling_speed: float | None = None,
    autoscale_idle_timeout_minutes: float | None = 1.0,
) -> tuple[str, str] | None:
    """Start the host's one shared cluster, which a bare `ray.init()` finds from any process.

    With `is_blocking`, runs until it is interrupted or shut down. Otherwise returns the addresses.
    """
    cluster = _setup(dict(locals()), is_global=True)
    if not is_blocking:
        return _addresses(cluster)
    with cluster:
        cluster._runtime.closed.wait()
    if failure := cluster.status().failure:
        raise ClusterClosedError(failure)
    return None


def shutdown_ray_cluster() -> None:
    """Close the active cluster, if there is one."""
    close_last_cluster()


def _addresses(cluster: RayCluster) -> tuple[str, str]:
    # No wait for the client server: Ray's client retries for longer than that takes to start.
    return cluster.address, cluster._client_address()


def _setup(arguments: dict[str, Any], is_global: bool) -> RayCluster:
    settings = {new: arguments.get(old) for old, new in _SETTINGS.items()}
    if settings["max_workers"] == MAX_NUM_WORKER_NODES:
        if settings["min_workers"] is not None:
            raise ConfigError(
                "MAX_NUM_WORKER_NODES means a fixed size that fills Spark. Leave out "
                "min_worker_nodes, or give max_worker_nodes as a number."
            )
        settings["max_workers"] = None
    elif settings["max_workers"] is None or settings["max_workers"] == 0:
        raise ConfigError("max_worker_nodes must be at least 1, or MAX_NUM_WORKER_NODES.")
    for store in ("object_store_memory", "head_object_store_memory"):
        size = settings[store]
        if isinstance(size, int | float) and 0 <= size < SMALLEST_OBJECT_STORE:
            settings[store] = SMALLEST_OBJECT_STORE if size else None
    if (minutes := arguments["autoscale_idle_timeout_minutes"]) is not None:
        settings["idle_timeout"] = f"{minutes:f}m" if isinstance(minutes, float) else f"{minutes}m"
    settings["collect_log_to_path"] = settings["collect_log_to_path"] or os.environ.get(
        "RAY_ON_SPARK_COLLECT_LOG_TO_PATH"
    )
    head = dict(arguments["head_node_options"] or {})
    worker = dict(arguments["worker_node_options"] or {})
    if is_global:
        head.setdefault("ray_client_server_port", _GLOBAL_CLIENT_PORT)
    # The autoscaler must know these, so they are settings here and not options.
    for key in ("resources", "labels"):
        settings[key], settings[f"head_{key}"] = worker.pop(key, None), head.pop(key, None)
    settings["dashboard"] = head.pop("include_dashboard", None)
    settings["dashboard_host"] = head.pop("dashboard_host", None)
    settings.update(
        head_node_options=head,
        worker_node_options=worker,
        startup_timeout=_SECONDS_WITHOUT_PROGRESS,
    )
    try:
        config = ClusterConfig(**{key: it for key, it in settings.items() if it is not None})
        return launch(
            None,
            config,
            is_global=is_global,
            vet=_require_recommended_size if arguments["strict_mode"] else lambda plan: None,
            settle_for_fewer=True,
        )
    except ConfigError as error:
        raise ConfigError(_in_drop_in_words(str(error))) from None


def _in_drop_in_words(message: str) -> str:
    spelling = {new: old for old, new in _SETTINGS.items()}
    spelling["idle_timeout"] = "autoscale_idle_timeout_minutes"
    as_keyword = rf"(?<![\w.'])({'|'.join(spelling)})(?=[:=])|\b(min_workers|max_workers)\b"
    return re.sub(as_keyword, lambda match: spelling[match[0]], message)


def _apply_deprecated(arguments: dict[str, Any], extra: dict[str, Any]) -> None:
    refuse_unknown(extra, [*arguments, *_DEPRECATED])
    for old, value in extra.items():
        new = _DEPRECATED[old]
        if arguments[new] is not None:
            raise ConfigError(f"{old} is the old name of {new}. Pass only {new}.")
        warnings.warn(f"{old} is deprecated; use {new}.", DeprecationWarning, stacklevel=4)
        arguments[new] = value


def _require_recommended_size(plan: ClusterPlan) -> None:
    for shape in (group.shape for group in plan.groups.values()):
        if shape.cpus < 4 or shape.memory < 10 * GIB:
            raise ConfigError(
                f"strict_mode asks for 4 CPUs and 10 GiB of memory per worker, and these would "
                f"have {shape.cpus} and {format_size(shape.memory)}. Raise num_cpus_worker_node "
                "and memory_worker_node, or pass strict_mode=False."
            )
