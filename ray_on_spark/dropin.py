"""The functions of `ray.util.spark`, with the same signatures."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from .api import Launched, close_last_cluster, launch
from .config.model import SMALLEST_OBJECT_STORE, ClusterConfig, refuse_unknown
from .config.sources import load_config
from .config.units import GIB, format_size
from .driver.cluster_spec import Mode
from .driver.keep_alive import serve_after_the_script
from .driver.runtime import Runtime
from .dropin_words import ARGUMENTS, argument_for, reword
from .errors import ClusterClosedError, ConfigError, StartupError
from .sizing.plan import ClusterPlan

MAX_NUM_WORKER_NODES = -1

_SECONDS_WITHOUT_PROGRESS = 120
_GLOBAL_CLIENT_PORT = 10001
_ONE_MINUTE = float("1")  # an object of its own, which shows that the caller gave none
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
    autoscale_idle_timeout_minutes: float | None = _ONE_MINUTE,
    **kwargs: Any,
) -> tuple[str, str]:
    """Start Ray in the active Spark session. Returns its address and its `ray://` address."""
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
    """Start the host's one shared cluster, which a bare `ray.init()` finds from any process.

    With `is_blocking`, runs until it is interrupted or shut down. Otherwise returns the addresses,
    and keeps the process alive until then.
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
    """Close the active cluster, if there is one."""
    close_last_cluster()


def _addresses(runtime: Runtime) -> tuple[str, str]:
    # No wait for the client server: Ray's client retries for longer than that takes to start.
    return runtime.addresses.gcs, runtime.addresses.client


def _setup(arguments: dict[str, Any], is_global: bool) -> Launched:
    in_our_words = functools.partial(reword, is_global=is_global)
    with _reworded(in_our_words):
        settings = _settings(arguments)
        ClusterConfig(**settings)  # alone, since a variable or a file speaks in its own terms
    config = load_config(settings, defaults={"startup_timeout": _SECONDS_WITHOUT_PROGRESS})
    if arguments["max_worker_nodes"] == MAX_NUM_WORKER_NODES:
        config = config.model_copy(update={"min_workers": None, "max_workers": None})
    if is_global and not config.port_range:
        options = {"ray_client_server_port": _GLOBAL_CLIENT_PORT, **config.head_node_options}
        config = config.model_copy(update={"head_node_options": options})
    mode = Mode(
        is_global=is_global,
        vet=_require_recommended_size if arguments["strict_mode"] else lambda plan: None,
        settle_for_fewer=True,
        reword=in_our_words,
    )
    with _reworded(in_our_words):
        return launch(None, config, mode)


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """Only those that the caller gave."""
    settings = {setting: arguments.get(name) for setting, name in ARGUMENTS.items()}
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
    if (minutes := settings.pop("idle_timeout")) is not None and minutes is not _ONE_MINUTE:
        settings["idle_timeout"] = f"{minutes:f}m" if isinstance(minutes, float) else f"{minutes}m"
    settings["collect_log_to_path"] = settings["collect_log_to_path"] or None
    return {name: value for name, value in settings.items() if value is not None}


@contextlib.contextmanager
def _reworded(in_our_words: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except (ConfigError, StartupError) as error:
        error.args = (in_our_words(error.args[0]),)
        raise


def _apply_deprecated(arguments: dict[str, Any], extra: dict[str, Any]) -> None:
    for setting in extra.keys() & ClusterConfig.model_fields.keys():
        instead = argument_for(setting, is_global=False)
        verb = "Pass" if setting in ARGUMENTS else "Set the environment variable"
        raise ConfigError(f"{setting}= belongs to start_cluster. {verb} {instead} instead.")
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
