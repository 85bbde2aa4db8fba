"""What Spark's types say and Arrow's cannot: a collation, an interval's fields, a time's digits."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import types as spark_types

from ray_on_spark.data.remote.conversion.column_facts import Path

_INTERVAL = spark_types.DayTimeIntervalType
_MICROSECONDS = {
    _INTERVAL.DAY: 86_400_000_000,
    _INTERVAL.HOUR: 3_600_000_000,
    _INTERVAL.MINUTE: 60_000_000,
    _INTERVAL.SECOND: 1,
}
_DIGITS_OF_A_NANOSECOND = 9


def relabelled(
    natural: spark_types.StructType,
    origins: Mapping[str, spark_types.DataType],
    grains: Mapping[Path, int],
    path: Path = (),
) -> spark_types.StructType:
    """Each field takes its origin's label, unless a value is now finer than that allows."""
    labelled = spark_types.StructType()
    for field in natural:
        origin = origins.get(field.name)
        labelled.add(field.name, _label(field.dataType, origin, grains, (*path, field.name)))
    return labelled


def _label(
    natural: Any, origin: Any, grains: Mapping[Path, int], path: Path
) -> spark_types.DataType:
    if type(origin) is not type(natural):
        return natural
    if isinstance(natural, spark_types.StructType):
        return relabelled(natural, {it.name: it.dataType for it in origin}, grains, path)
    if isinstance(natural, spark_types.ArrayType):
        return spark_types.ArrayType(_label(natural.elementType, origin.elementType, grains, path))
    if isinstance(natural, spark_types.MapType):
        return spark_types.MapType(
            _label(natural.keyType, origin.keyType, grains, path),
            _label(natural.valueType, origin.valueType, grains, path),
        )
    if unit := grain(origin):
        return natural if grains.get(path, 0) % unit else origin
    return origin if isinstance(natural, spark_types.StringType) else natural


def grain(kind: Any) -> int:
    """The step between an interval's or a time's values, in Arrow's unit. 0 for other types."""
    if isinstance(kind, _INTERVAL):
        return _MICROSECONDS[kind.endField]
    if kind.typeName() == "time":
        return int(10 ** (_DIGITS_OF_A_NANOSECOND - kind.precision))
    return 0
