"""Fixes the order of rows that Spark leaves to chance, so that a lost block comes back the same."""

from typing import Any

from pyspark.sql import functions
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from ray_on_spark.sizing.plan import ClusterPlan
from ray_on_spark_server.spark.jobs import is_connect
from ray_on_spark_server.spark.jvm import Jvm, order_after_shuffle


def in_repeatable_order(frame: Any, plan: ClusterPlan) -> Any:
    """A task fetches a shuffle's parts from other executors in any order. Names must be plain."""
    spark = frame.sparkSession
    if is_connect(spark):
        return frame
    if not plan.max_slots and _has_one_executor(Jvm(spark.sparkContext)):
        return frame
    if (keys := order_after_shuffle(frame)) is None:
        return frame
    names = frame.columns
    hashable = (
        it.name if _can_hash(it.dataType) else functions.col(it.name).cast("string")
        for it in frame.schema
    )
    # The hash skips nulls, so it alone would tie (1, null) with (null, 1).
    tie_breaker = functions.xxhash64(*hashable, *map(functions.isnull, names))
    return frame.sortWithinPartitions(*(names[it] for it in keys), tie_breaker)


def _has_one_executor(jvm: Jvm) -> bool:
    return jvm.is_local or ((ids := jvm.executor_ids()) is not None and len(ids) < 2)


def _can_hash(kind: DataType) -> bool:
    if isinstance(kind, StructType):
        return all(_can_hash(it.dataType) for it in kind)
    if isinstance(kind, ArrayType):
        return _can_hash(kind.elementType)
    return not isinstance(kind, MapType) and kind.typeName() != "variant"
