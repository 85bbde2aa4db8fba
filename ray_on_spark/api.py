"""Hand data between Spark and Ray, without passing it through the driver.

`start_cluster`, `plan_cluster` and the process's one active cluster.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import logging
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ray_on_spark.errors import ConfigError, TransferError

from .cluster import RayCluster
from .config.model import ClusterConfig, WorkerGroup, refusing_unknown
from .config.sources import load_config
from .driver import patches, ray_data_calls
from .driver.auth import variables
from .driver.cluster_spec import Mode, plan_only
from .driver.runtime import Runtime
from .driver.startup import start
from .errors import StartupError, with_short_tracebacks
from .sizing.plan import ClusterPlan


class Launched(NamedTuple):
    runtime: Runtime  # for this package
    cluster: RayCluster  # for the user


_last: Launched | None = None
_starting = threading.RLock()


@with_short_tracebacks
@refusing_unknown
def start_cluster(
    spark: Any = None,
    *,
    min_workers: int | None = None,
    max_workers: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    memory: float | str | None = None,
    object_store_memory: float | str | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str | float] | None = None,
    idle_timeout: float | str | None = None,
    groups: Mapping[str, WorkerGroup | Mapping[str, Any]] | None = None,
    name: str | None = None,
    autoscaler: Literal["v1", "v2"] | None = None,
    upscaling_speed: float | None = None,
    lend_to_spark: bool | None = None,
    ray_share: float | None = None,
    reserve_for_spark: int | None = None,
    env: Mapping[str, str | float | None] | list[Any] | tuple[Any, ...] | set[str] | None = None,
    authenticate: bool | None = None,
    encrypt: bool | None = None,
    port_range: str | tuple[int, int] | list[int] | None = None,
    dashboard: bool | None = None,
    dashboard_host: str | None = None,
    startup_timeout: float | str | None = None,
    progress: bool | None = None,
    temp_root: str | os.PathLike[str] | None = None,
    stable_dir: str | os.PathLike[str] | None = None,
    collect_log_to_path: str | os.PathLike[str] | None = None,
    event_log: str | os.PathLike[str] | None = None,
    head_cpus: int | None = None,
    head_gpus: int | None = None,
    head_memory: float | str | None = None,
    head_object_store_memory: float | str | None = None,
    head_resources: Mapping[str, float] | None = None,
    head_labels: Mapping[str, str | float] | None = None,
    head_host: str | None = None,
    head_node_options: Mapping[str, Any] | None = None,
    worker_node_options: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    replace: bool = False,
) -> RayCluster:
    """Start Ray in a Spark session and wait for its minimum workers. `ray.init()` then finds it.

    If this process has a cluster with the same settings, that one is returned.

    A setting that is left out, or None, comes from the variable `RAY_ON_SPARK_<NAME>`, then from
    the `config` file, then from its default. Sizes are bytes or text such as "4g". Durations are
    seconds or text such as "5m".

    Args:
        spark: A classic or Connect session. Default: the active one.
        min_workers: Workers to wait for and to keep. Default: `max_workers` if that is given, or
            else what fits Spark now.
        max_workers: The most workers, of all groups together. Required over Spark Connect.
            Default: what fits Spark.
        cpus: Of each worker. Default: a whole executor's, but one task's in local mode, under
            dynamic allocation and over Connect.
        gpus: Of each worker. Default: found as `cpus` is, but none if `cpus` is given.
        memory: What each worker may promise to tasks. Default: the rest of its share.
        object_store_memory: Of each worker, at least 75 MiB. Default: 30% of its share.
        resources: Each worker's custom resources, in whole numbers.
        labels: Each worker's labels, for label selectors.
        idle_timeout: After this, an idle worker above the minimum goes. Default: 60 s.
        groups: Several shapes of worker, by name. The settings from `cpus` to `idle_timeout` are
            then each group's defaults. Default: one group, named "worker".
        name: Shown in the Spark UI, and taken by `attach`. Default: `ray-<id>`.
        autoscaler: Which of Ray's autoscalers runs. Default: "v2", but "v1" before Ray 2.47.
        upscaling_speed: New nodes at a time, as a multiple of those running. Default: unlimited.
        lend_to_spark: Workers hand their slots to Spark when it has tasks waiting. Default: True.
        ray_share: The part of the slots that Ray gets while both engines want more. Default: 0.5.
        reserve_for_spark: Task slots that Ray never takes. Default: 0.
        env: Variables for every node: a mapping, or a list of "NAME=value". A name with no value
            forwards the driver's.
        authenticate: False opens Ray to anyone who can reach its ports. Default: True, unless
            `RAY_AUTH_MODE` is "disabled".
        encrypt: Use TLS for Ray, the job server and rows. Default: True if Spark encrypts its own
            traffic or `RAY_USE_TLS` is set.
        port_range: The ports that the cluster may listen on, as "20000-20999". At least 200.
            Default: any.
        dashboard: Run Ray's dashboard, with its Jobs and state APIs. Default: True.
        dashboard_host: Where it listens. Default: loopback, or everywhere behind a platform's
            proxy.
        startup_timeout: For the head and the minimum workers together. Default: 5 min.
        progress: Show progress on standard error. Default: True.
        temp_root: Where each node keeps logs and spilled objects. Default: /tmp, or the platform's.
        stable_dir: A fixed folder on each host, with links to the logs and metrics settings.
        collect_log_to_path: Each node copies its logs here when it ends. Use a shared mount.
        event_log: A JSON Lines file that events are added to.
        head_cpus: CPUs that the head offers to tasks. Default: 0.
        head_gpus: GPUs that the head offers to tasks. Default: 0.
        head_memory: What the head may promise to tasks. Default: 1 GiB at most, or from the
            driver's memory if the head has CPUs or GPUs.
        head_object_store_memory: The head's object store. Default: as for `head_memory`.
        head_resources: The head's custom resources.
        head_labels: The head's labels.
        head_host: The address at which executors reach this process. Default: `spark.driver.host`.
        head_node_options: Further `ray start` options, as `{"node_name": "a"}`. None is a flag.
        worker_node_options: The same, for workers.
        config: A YAML file of these settings. Default: the one that `RAY_ON_SPARK_CONFIG` names.
        replace: Close this process's running cluster, and start anew.

    Raises:
        ConfigError: A setting is unknown or wrong, or cannot work on this Spark application.
        StartupError: The cluster did not start, or one with other settings is running.
    """
    wanted = _config_from(locals())
    with _starting:
        running = _running()
        if running and replace:
            running.cluster.close()
        elif running:
            _require_same(running.runtime, spark, wanted)
            return running.cluster
        return launch(spark, wanted).cluster


@with_short_tracebacks
@refusing_unknown
def plan_cluster(
    spark: Any = None,
    *,
    min_workers: int | None = None,
    max_workers: int | None = None,
    cpus: int | None = None,
    gpus: int | None = None,
    memory: float | str | None = None,
    object_store_memory: float | str | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str | float] | None = None,
    idle_timeout: float | str | None = None,
    groups: Mapping[str, WorkerGroup | Mapping[str, Any]] | None = None,
    name: str | None = None,
    autoscaler: Literal["v1", "v2"] | None = None,
    upscaling_speed: float | None = None,
    lend_to_spark: bool | None = None,
    ray_share: float | None = None,
    reserve_for_spark: int | None = None,
    env: Mapping[str, str | float | None] | list[Any] | tuple[Any, ...] | set[str] | None = None,
    authenticate: bool | None = None,
    encrypt: bool | None = None,
    port_range: str | tuple[int, int] | list[int] | None = None,
    dashboard: bool | None = None,
    dashboard_host: str | None = None,
    startup_timeout: float | str | None = None,
    progress: bool | None = None,
    temp_root: str | os.PathLike[str] | None = None,
    stable_dir: str | os.PathLike[str] | None = None,
    collect_log_to_path: str | os.PathLike[str] | None = None,
    event_log: str | os.PathLike[str] | None = None,
    head_cpus: int | None = None,
    head_gpus: int | None = None,
    head_memory: float | str | None = None,
    head_object_store_memory: float | str | None = None,
    head_resources: Mapping[str, float] | None = None,
    head_labels: Mapping[str, str | float] | None = None,
    head_host: str | None = None,
    head_node_options: Mapping[str, Any] | None = None,
    worker_node_options: Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
) -> ClusterPlan:
    """What `start_cluster` would start with these arguments, and why. Runs one short Spark task.

    Each argument is explained at `start_cluster`.
    """
    return plan_only(spark, _config_from(locals()))


def active_cluster() -> RayCluster | None:
    """The cluster that this process started, if it is still running."""
    return launched.cluster if (launched := _running()) else None


def active_runtime() -> Runtime | None:
    return launched.runtime if (launched := _running()) else None


def close_last_cluster() -> None:
    if _last:
        _last.cluster.close()


def launch(spark: Any, config: ClusterConfig, mode: Mode | None = None) -> Launched:
    def activate(runtime: Runtime) -> RayCluster:
        global _last
        runtime.lifetime.enter(ray_data_calls.answered(active_runtime))
        _last = Launched(runtime, RayCluster(runtime))
        return _last.cluster

    with _starting:
        _make_way()
        return Launched(*start(spark, config, mode or Mode(), activate))


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Let another cluster be the active one, with the slots of this one, whose head stays."""
    global _last
    if (launched := _running()) is None:
        yield
        return
    runtime, cluster = launched
    groups, was_connected = cluster.status().groups, patches.is_connected()
    runtime.disconnect_ray()
    for group in groups:
        cluster.scale(0, group=group.name, force=True)
    _last = None
    try:
        yield
    finally:
        _last = launched
        patches.stop_refusing()
        for group in groups:
            cluster.adapt(minimum=group.min_workers, maximum=group.max_workers, group=group.name)
        if was_connected:
            import ray

            ray.init(cluster.address)
        least = sum(group.min_workers for group in groups)
        cluster.wait_for_workers(least, runtime.config.startup_timeout)


def _config_from(arguments: Mapping[str, Any]) -> ClusterConfig:
    settings = {name: arguments[name] for name in ClusterConfig.model_fields}
    return load_config(settings, arguments["config"])


def _running() -> Launched | None:
    last = _last
    return None if last is None or last.cluster.is_shutdown else last


def _require_same(running: Runtime, spark: Any, wanted: ClusterConfig) -> None:
    changed = [name for name, value in wanted if value != getattr(running.config, name)]
    if spark is not None and spark is not running.spark:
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
    patches.stop_refusing()
    if patches.is_connected():
        raise StartupError(
            "This process is connected to another Ray cluster. Call ray.shutdown() first."
        )
    variables.drop_adopted()


if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType
    from ray.data import Dataset

_A_COUNT = "a whole number above 0"


def to_ray(df: DataFrame, *, blocks: int | None = None) -> Dataset:
    """Evaluate a DataFrame now, into the object stores of the active cluster's workers.

    Every row arrives once, in partition order. Memory is freed when the Dataset is dropped, and
    a block that is lost with its worker is computed again. `blocks` is how many the Dataset has,
    and so how many Ray tasks can work on it at once; by default, one for each partition or 32 MiB.
    """
    if blocks is not None and not _is_count(blocks):
        raise ConfigError(f"to_ray: blocks must be {_A_COUNT}, not {blocks!r}.")
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.to_ray import dataset_from

    return dataset_from(df, blocks and int(blocks))


def to_spark(
    ds: Dataset, *, schema: str | StructType | None = None, detach: bool = False
) -> DataFrame:
    """Execute a Dataset now, and return a DataFrame that reads its blocks from Ray's nodes.

    The DataFrame can be evaluated any number of times while the cluster runs. Memory is freed
    when it, and every DataFrame and view made from it, is dropped.

    `schema`, as DDL text or a StructType, sets the columns' types, and a value that does not fit
    is refused. `detach` copies the rows into Spark now, so that they outlive the cluster.
    """
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.to_spark import dataframe_from

    return dataframe_from(ds, schema, detach)


def map_in_ray(
    df: DataFrame,
    function_or_class: Callable[..., Any],
    schema: str | StructType,
    *,
    batch_size: int | None = None,
    concurrency: int | tuple[int, int] | None = None,
    batch_format: Literal["pyarrow", "pandas", "numpy"] = "pyarrow",
    num_cpus: float = 0,
    num_gpus: float = 0,
    fn_args: Iterable[Any] | None = None,
    fn_kwargs: Mapping[str, Any] | None = None,
    fn_constructor_args: Iterable[Any] | None = None,
    fn_constructor_kwargs: Mapping[str, Any] | None = None,
    **actor_options: Any,
) -> DataFrame:
    """`mapInArrow` with Ray's actors doing the work: lazy, and for streams too.

    The function takes one batch of up to `batch_size` rows, and returns or yields batches with the
    columns of `schema`. A class is built once in each actor, and then called. `concurrency` is the
    number of actors, or the least and the most; by default they follow the work. An actor reserves
    no CPU unless asked, since it works while a Spark task waits. `actor_options` are Ray's own,
    such as `memory`, `resources` and `runtime_env`.
    """
    if batch_size is not None and not _is_count(batch_size):
        raise ConfigError(f"map_in_ray: batch_size must be {_A_COUNT}, not {batch_size!r}.")
    bounds = _bounds(concurrency)
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.map_in_ray import Call, mapped_frame

    call = Call(
        function_or_class,
        batch_size and int(batch_size),
        batch_format,
        (tuple(fn_args or ()), dict(fn_kwargs or {})),
        (tuple(fn_constructor_args or ()), dict(fn_constructor_kwargs or {})),
    )
    options = {"num_cpus": num_cpus or 0, "num_gpus": num_gpus or 0, **actor_options}
    return mapped_frame(df, call, schema, bounds, options)


def _bounds(concurrency: Any) -> tuple[int, int | None]:
    if concurrency is None:
        return 1, None
    pair = concurrency if isinstance(concurrency, tuple | list) else (concurrency, concurrency)
    if len(pair) != 2 or not all(map(_is_count, pair)) or pair[0] > pair[1]:
        raise ConfigError(
            f"map_in_ray: concurrency must be {_A_COUNT}, or the least and the most as in (1, 8), "
            f"not {concurrency!r}."
        )
    return int(pair[0]), int(pair[1])


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


@functools.cache
def _require_rays_interfaces() -> None:
    from ray_on_spark.data.ray_compat import EXTRAS, NEEDED
    from ray_on_spark.node.ray_compat.features import UnsupportedRay, require, warning_about

    try:
        require(NEEDED)
    except UnsupportedRay as error:
        raise TransferError(f"Data cannot be moved. {error}") from None
    if warning := warning_about(EXTRAS):
        logging.getLogger("ray_on_spark").warning("%s", warning)


def _require_data_extra() -> None:
    for module in ("pyarrow", "pandas"):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"Moving data needs {module}, which is not installed. "
                "Run: pip install 'ray-on-spark[data]'"
            )
