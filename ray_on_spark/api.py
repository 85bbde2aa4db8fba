"""The public functions that start a cluster, and those that move data between Spark and Ray."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from .cluster import RayCluster, launch
from .config.model import ClusterConfig, WorkerGroup, refusing_unknown
from .config.sources import load_config
from .driver import active
from .driver.cluster_spec import plan_only
from .errors import ConfigError, with_short_tracebacks
from .sizing.plan import ClusterPlan

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType
    from ray.data import Dataset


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
    """Start a Ray cluster in a Spark session, and wait until its minimum workers are running.

    Afterwards, `ray.init()` in this process connects to the cluster. If this process already has a
    cluster with the same settings, that cluster is returned.

    A setting that you leave out, or pass as None, is taken from the environment variable
    `RAY_ON_SPARK_<NAME>`, then from the `config` file, and then from its default. A size is a
    number of bytes or text such as "4g". A duration is a number of seconds or text such as "5m".

    Args:
        spark: A classic or Spark Connect session. Default: the active session.
        min_workers: The number of workers to wait for, and to keep when idle. Default:
            `max_workers` if you give that, or else as many as fit into Spark now.
        max_workers: The most workers that may run, in all groups together. It is required with a
            remote Spark Connect server. Default: as many as fit into Spark at its largest.
        cpus: The CPUs of each worker. Default: all of an executor's cores, but those of one Spark
            task in local mode, under dynamic allocation and with a remote Connect server.
        gpus: The GPUs of each worker. Default: chosen like `cpus`, but 0 if you give `cpus`.
        memory: The memory that Ray may promise to the tasks on each worker. Default: the worker's
            share of the memory beside its executor, minus its object store.
        object_store_memory: The size of each worker's object store, at least 75 MiB. Default: 30%
            of the worker's share of memory.
        resources: The custom Ray resources of each worker, in whole numbers.
        labels: The labels of each worker, for Ray's label selectors.
        idle_timeout: How long a worker above the minimum may be idle before it is removed. Default:
            60 s.
        groups: Several kinds of worker, as a mapping from names to `WorkerGroup`s. The settings
            from `cpus` to `idle_timeout` then become the defaults of every group. Default: one
            group, named "worker".
        name: The name that the Spark UI shows, and by which `attach` finds the cluster. Default:
            `ray-<id>`.
        autoscaler: Which of Ray's autoscalers runs. Default: "v2", but "v1" before Ray 2.47.
        upscaling_speed: How many workers may be launched at a time, as a multiple of those that are
            running. Default: unlimited.
        lend_to_spark: Whether workers hand their task slots to Spark when it has tasks waiting.
            Default: True.
        ray_share: The fraction of Spark's task slots that Ray gets while both engines want more.
            Default: 0.5.
        reserve_for_spark: The number of task slots that Ray never takes. Default: 0.
        env: Environment variables for every node, as a mapping or a list of "NAME=value". A name
            without a value passes on the driver's value.
        authenticate: Whether callers must authenticate. If False, anyone who can reach Ray's ports
            can run code as you. Default: True, unless `RAY_AUTH_MODE` is "disabled".
        encrypt: Whether Ray, the job server and data transfers use TLS. Default: True if Spark
            encrypts its own traffic or `RAY_USE_TLS` is set.
        port_range: The only ports that the cluster may listen on, such as "20000-20999". The range
            needs at least 200 ports. Default: any port.
        dashboard: Whether the cluster has Ray's dashboard. Ray's Jobs and state APIs need it.
            Default: True.
        dashboard_host: The address on which the dashboard listens. Default: loopback, or all
            interfaces behind a platform's proxy.
        startup_timeout: How long the head and the minimum workers may take to start, in total.
            Default: 5 min.
        progress: Whether progress is shown on standard error. Default: True.
        temp_root: The folder in which each node keeps its logs and spilled objects. Default: /tmp,
            or the platform's local disk.
        stable_dir: A fixed folder on each host, which gets links to Ray's logs and to its
            Prometheus discovery file.
        collect_log_to_path: A folder to which each node copies its logs when it stops. Use a mount
            that all hosts share, or the URI of a store, such as `s3://bucket/logs`.
        event_log: A JSON Lines file to which the cluster's events are appended, or the URI of a
            folder in a store.
        head_cpus: The CPUs that the head offers to tasks. Default: 0.
        head_gpus: The GPUs that the head offers to tasks. Default: 0.
        head_memory: The memory that Ray may promise to tasks on the head. Default: at most 1 GiB,
            or a part of the driver's memory if the head has CPUs or GPUs.
        head_object_store_memory: The size of the head's object store. Default: chosen like
            `head_memory`.
        head_resources: The custom Ray resources of the head.
        head_labels: The labels of the head.
        head_host: The address at which executors can reach this process. Default:
            `spark.driver.host`.
        head_node_options: More `ray start` options for the head, such as `{"node_name": "a"}`. For
            a flag that takes no value, give None.
        worker_node_options: More `ray start` options for the workers, in the same form.
        config: A YAML file of these settings. Default: the file that `RAY_ON_SPARK_CONFIG` names.
        replace: If this process has a running cluster, close it and start a new one.

    Raises:
        ConfigError: A setting is unknown or wrong, or cannot work on this Spark application.
        StartupError: The cluster did not start, or this process already has a cluster with other
            settings.
    """
    wanted = _config_from(locals())
    with active.start_lock:
        running = active.running()
        if running and replace:
            running.cluster.close()
        elif running:
            active.require_same_settings(running.runtime, spark, wanted)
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
    """Return what `start_cluster` would start with these arguments, and why.

    This runs one short Spark task to inspect an executor, and does not start Ray. See
    `start_cluster` for the meaning of each argument.
    """
    return plan_only(spark, _config_from(locals()))


def active_cluster() -> RayCluster | None:
    """Return the running cluster that this process started, or None if there is none."""
    return launched.cluster if (launched := active.running()) else None


def to_ray(df: DataFrame, *, blocks: int | None = None, lazy: bool = False) -> Dataset:
    """Return a DataFrame's rows as a Ray Dataset.

    By default the DataFrame is evaluated now, and its rows are stored in the object stores of the
    active cluster's workers until you drop the Dataset. Every row arrives once, in partition order.
    If a worker is lost, its blocks are computed again.

    Args:
        df: The DataFrame to evaluate.
        blocks: The number of blocks in the Dataset, which is how many Ray tasks can work on it at
            once. Default: one for each partition, or for each 32 MiB of a larger partition.
        lazy: Return at once, and have Spark compute each partition when Ray reads it, in every
            pass. Use it for rows that do not fit the object stores.

    Raises:
        ColumnError: A column has a type that cannot be moved to Ray.
        TransferError: The rows could not be moved.
    """
    from .data import preconditions

    preconditions.require_count("to_ray: blocks", blocks)
    if lazy and blocks is not None:
        raise ConfigError(
            "to_ray: blocks cannot be used with lazy=True, which does not count the rows first. "
            f"Leave it out, or pass df.repartition({blocks})."
        )
    preconditions.require_libraries()
    from .data.to_ray import dataset_from, lazy_dataset_from

    return lazy_dataset_from(df) if lazy else dataset_from(df, blocks and int(blocks))


def to_spark(
    ds: Dataset, *, schema: str | StructType | None = None, detach: bool = False
) -> DataFrame:
    """Execute a Ray Dataset now, and return a DataFrame that reads its blocks from Ray's nodes.

    You can evaluate the DataFrame any number of times while the cluster runs. Ray's memory is freed
    when you have dropped the DataFrame, and every DataFrame and view made from it.

    Args:
        ds: The Dataset to execute.
        schema: The columns' types, as DDL text or a `StructType`. A value that does not fit its
            type is an error. Default: the types follow from the Dataset.
        detach: Copy the rows into Spark now, so that the DataFrame still works after the cluster
            has closed.

    Raises:
        ColumnError: A column has no Spark type, or does not fit `schema`.
        TransferError: The rows could not be moved.
    """
    from .data import preconditions

    preconditions.require_libraries()
    from .data.to_spark import dataframe_from

    return dataframe_from(ds, schema, detach)


def _config_from(arguments: Mapping[str, Any]) -> ClusterConfig:
    settings = {name: arguments[name] for name in ClusterConfig.model_fields}
    return load_config(settings, arguments["config"])
