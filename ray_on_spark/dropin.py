"""The functions of `ray.util.spark`, with the same signatures."""

from __future__ import annotations

import functools
import logging
import warnings
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

from .cluster import launch
from .config.model import SMALLEST_OBJECT_STORE, ClusterConfig, refuse_unknown
from .config.sources import load_config, variable_for
from .config.units import GIB, format_size
from .driver.active import Launched, close_last_cluster
from .driver.cluster_spec import Mode
from .driver.global_cluster import serve_after_the_script
from .driver.runtime import Runtime
from .errors import ClusterClosedError, ConfigError, StartupError
from .sizing.plan import ClusterPlan

MAX_NUM_WORKER_NODES = -1
"""Pass this as `max_worker_nodes` for a cluster of fixed size that fills Spark."""

_SECONDS_WITHOUT_PROGRESS = 120
_GLOBAL_CLIENT_PORT = 10001
# The default is told from a caller's own 1.0 by identity, so that a variable or a file can apply.
_ONE_MINUTE = float("1")
# Each setting of `start_cluster` that has an argument here, and that argument.
_ARGUMENTS = {
    "max_workers": "max_worker_nodes",
    "min_workers": "min_worker_nodes",
    "cpus": "num_cpus_worker_node",
    "gpus": "num_gpus_worker_node",
    "memory": "memory_worker_node",
    "object_store_memory": "object_store_memory_worker_node",
    "head_cpus": "num_cpus_head_node",
    "head_gpus": "num_gpus_head_node",
    "head_memory": "memory_head_node",
    "head_object_store_memory": "object_store_memory_head_node",
    "temp_root": "ray_temp_root_dir",
    "collect_log_to_path": "collect_log_to_path",
    "upscaling_speed": "autoscale_upscaling_speed",
    "idle_timeout": "autoscale_idle_timeout_minutes",
    "head_node_options": "head_node_options",
    "worker_node_options": "worker_node_options",
}
# Options of `ray start` that the autoscaler or the launcher must know, and so are settings here.
_HEAD_OPTIONS = {
    "resources": "head_resources",
    "labels": "head_labels",
    "memory": "head_memory",
    "object_store_memory": "head_object_store_memory",
    "include_dashboard": "dashboard",
    "dashboard_host": "dashboard_host",
}
_WORKER_OPTIONS = {"resources": "resources", "labels": "labels"}
_DEPRECATED = {
    "num_cpus_per_node": "num_cpus_worker_node",
    "num_gpus_per_node": "num_gpus_worker_node",
    "object_store_memory_per_node": "object_store_memory_worker_node",
}


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _refusing_removed(setup: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Explains the arguments that Ray removed. Python would only say that another is missing."""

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
    autoscale_idle_timeout_minutes: float | None = _ONE_MINUTE,
    **kwargs: Any,
) -> tuple[str, str]:
    """Start a Ray cluster in the active Spark session, like the function in `ray.util.spark`.

    The arguments are those of Ray 2.61. Afterwards, `active_cluster()` returns the cluster's
    handle.

    Returns:
        The cluster's address, and its `ray://` address for Ray Client.
    """
    arguments = dict(locals())
    _apply_deprecated(arguments, arguments.pop("kwargs"))
    return _addresses(_setup(arguments, is_global=False).runtime)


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
    autoscale_idle_timeout_minutes: float | None = _ONE_MINUTE,
) -> tuple[str, str] | None:
    """Start this host's one shared cluster, which a bare `ray.init()` finds from any process.

    The arguments are those of the function in Ray 2.61's `ray.util.spark`. With `is_blocking`, the
    call does not return until it is interrupted or the cluster is shut down. Without it, the call
    returns once the cluster is up, and the process stays alive until the cluster is shut down.

    Returns:
        The cluster's address and its `ray://` address, or None with `is_blocking`.
    """
    runtime, cluster = _setup(dict(locals()), is_global=True)
    if not is_blocking:
        serve_after_the_script(runtime)
        return _addresses(runtime)
    with cluster:
        runtime.lifetime.closed.wait()
    if failure := cluster.status().failure:
        raise ClusterClosedError(failure)
    return None


def shutdown_ray_cluster() -> None:
    """Close the cluster that this process started. If there is none, do nothing."""
    close_last_cluster()


def _addresses(runtime: Runtime) -> tuple[str, str]:
    # No wait for the client server: Ray's client retries for longer than that takes to start.
    return runtime.addresses.gcs, runtime.addresses.client


def _setup(arguments: dict[str, Any], is_global: bool) -> Launched:
    settings = _settings(arguments)
    _check(settings)
    config = load_config(settings, defaults={"startup_timeout": _SECONDS_WITHOUT_PROGRESS})
    if arguments["max_worker_nodes"] == MAX_NUM_WORKER_NODES:
        config = config.model_copy(update={"min_workers": None, "max_workers": None})
    if is_global and not config.port_range:
        options = {"ray_client_server_port": _GLOBAL_CLIENT_PORT, **config.head_node_options}
        config = config.model_copy(update={"head_node_options": options})
    mode = Mode(
        is_global=is_global,
        check_plan=_require_recommended_size if arguments["strict_mode"] else lambda plan: None,
        settle_for_fewer=True,
    )
    try:
        return launch(None, config, mode)
    except (ConfigError, StartupError) as error:
        error.args = (error.args[0] + _note_on_names(error.args[0], arguments),)
        raise


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the caller gave, as settings of `start_cluster`."""
    settings = {setting: arguments.get(name) for setting, name in _ARGUMENTS.items()}
    if settings["max_workers"] == MAX_NUM_WORKER_NODES:
        if settings["min_workers"] is not None:
            raise ConfigError(
                "MAX_NUM_WORKER_NODES means a fixed size that fills Spark. Leave out "
                "min_worker_nodes, or give max_worker_nodes as a number."
            )
        settings["max_workers"] = None
    elif settings["max_workers"] is None or settings["max_workers"] == 0:
        raise ConfigError("max_worker_nodes must be at least 1, or MAX_NUM_WORKER_NODES.")
    for name, moved in (
        ("head_node_options", _HEAD_OPTIONS),
        ("worker_node_options", _WORKER_OPTIONS),
    ):
        options = dict(settings[name] or {})
        settings |= {new: options.pop(old) for old, new in moved.items() if old in options}
        settings[name] = options or None
    for store in ("object_store_memory", "head_object_store_memory"):
        size = settings[store]
        if isinstance(size, int | float) and 0 <= size < SMALLEST_OBJECT_STORE:
            settings[store] = SMALLEST_OBJECT_STORE if size else None
            if size:  # `ray.util.spark` accepts such a size too, so it cannot be an error
                logging.getLogger("ray_on_spark").warning(
                    "%s is %s bytes, which is below Ray's minimum, so the store gets %s.",
                    _ARGUMENTS[store],
                    size,
                    format_size(SMALLEST_OBJECT_STORE),
                )
    if (minutes := settings.pop("idle_timeout")) is not None and minutes is not _ONE_MINUTE:
        settings["idle_timeout"] = f"{minutes:f}m" if isinstance(minutes, float) else f"{minutes}m"
    settings["collect_log_to_path"] = settings["collect_log_to_path"] or None
    return {name: value for name, value in settings.items() if value is not None}


def _check(settings: dict[str, Any]) -> None:
    """Checks each setting alone, so that an error begins with the argument that was wrong."""
    checked = {}
    for setting, value in settings.items():
        try:
            checked[setting] = getattr(ClusterConfig(**{setting: value}), setting)
        except ConfigError as error:
            if (argument := _ARGUMENTS.get(setting, setting)) == setting:
                raise
            raise ConfigError(f"{argument}: {error}") from None
    least, most = checked.get("min_workers", 0), checked.get("max_workers")
    if most is not None and least > most:
        raise ConfigError(
            f"min_worker_nodes={least} is above max_worker_nodes={most}. "
            "Lower the minimum, or raise the maximum."
        )


def _how_to_give(setting: str, arguments: Collection[str]) -> str:
    argument = _ARGUMENTS.get(setting)
    if argument in arguments:
        return f"the argument {argument}"
    return f"the environment variable {variable_for(setting)}"


def _note_on_names(message: str, arguments: Collection[str]) -> str:
    """Messages name settings as `start_cluster` does. This says how to give those ones here."""
    advice = message.partition("\n--- ")[0]  # what follows is quoted from logs
    ways = [
        f"{setting} is {_how_to_give(setting, arguments)}"
        for setting in ClusterConfig.model_fields
        if _ARGUMENTS.get(setting) != setting
        and (f" {setting}=" in advice or ("_" in setting and f" {setting}" in advice))
    ]
    return f"\nIn this function, {', and '.join(ways)}." if ways else ""


def _apply_deprecated(arguments: dict[str, Any], extra: dict[str, Any]) -> None:
    for setting in extra.keys() & ClusterConfig.model_fields.keys():
        instead = _how_to_give(setting, arguments)
        raise ConfigError(f"{setting}= belongs to start_cluster. Use {instead} instead.")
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
