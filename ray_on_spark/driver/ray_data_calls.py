"""`ray.data.from_spark` and `Dataset.to_spark`, in terms of `to_ray` and `to_spark`."""

from __future__ import annotations

import uuid
from typing import Any

import ray_on_spark  # its names load on first use, so a start imports nothing for transfers
from ray_on_spark_server.spark.jobs import is_connect

from ..errors import ConfigError
from .active import active_runtime


def from_spark(
    df: Any,
    *,
    parallelism: int | None = None,
    override_num_blocks: int | None = None,
    use_spark_chunk_api: bool | None = None,
) -> Any:
    """`use_spark_chunk_api` picks one of Databricks' own two routes, so it has no effect here."""
    # To Ray, -1 means that it should choose.
    counts = [it for it in (override_num_blocks, parallelism) if it not in (None, -1)]
    options: dict[str, Any] = {"blocks": counts[0]} if counts else {}
    return ray_on_spark.to_ray(df, **options)


def to_spark(dataset: Any, /, spark: Any, **options: Any) -> Any:
    """`options` are those of our own `to_spark`."""
    if not hasattr(spark, "createDataFrame"):
        raise TypeError(f"Dataset.to_spark takes a SparkSession, not {type(spark)}.")
    cluster = active_runtime()
    if cluster is None or spark is cluster.spark:
        return ray_on_spark.to_spark(dataset, **options)
    ours = cluster.spark
    if is_connect(spark) or is_connect(ours) or spark.sparkContext is not ours.sparkContext:
        raise ConfigError(
            f"Dataset.to_spark got a Spark session that shares no SparkContext with Ray cluster "
            f"{cluster.name}, so a DataFrame cannot be handed to it. Pass the session that the "
            "cluster was started in, or start the cluster in this one."
        )
    frame = ray_on_spark.to_spark(dataset, **options)
    return frame if _are_one_session(ours, spark) else _moved(frame, spark)


def _are_one_session(ours: Any, theirs: Any) -> bool:
    """PySpark can make several objects for one session, which shows in their shared settings."""
    key = f"ray_on_spark.probe.{uuid.uuid4().hex}"
    ours.conf.set(key, "seen")
    try:
        return bool(theirs.conf.get(key, None))
    finally:
        ours.conf.unset(key)


def _moved(frame: Any, spark: Any) -> Any:
    """The same rows in another session of the application, with its views and settings."""
    view = f"ray_on_spark_{uuid.uuid4().hex}"
    frame.createGlobalTempView(view)
    try:
        return spark.table(f"`{spark.conf.get('spark.sql.globalTempDatabase')}`.{view}")
    finally:
        spark.catalog.dropGlobalTempView(view)
