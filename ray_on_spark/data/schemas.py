"""Converts schemas between Spark and Arrow, and refuses by name the columns that cannot move.

Some details of a Spark type have no counterpart in Arrow: a collation, an interval's fields, a
time's precision. `with_original_details` restores them on the way back.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import pyarrow as pa
from pyspark.sql import types as spark_types

from ray_on_spark.data.remote.conversion.arrow_types import (
    VARIANT_IN_RAY,
    is_variant,
    repeated_columns,
    require_distinct_fields,
    wire_type,
)
from ray_on_spark.data.remote.conversion.column_facts import Path, is_number
from ray_on_spark.data.remote.conversion.open_types import filled, settled_type
from ray_on_spark.errors import ColumnError

_INTERVAL = spark_types.DayTimeIntervalType
_MICROSECONDS = {
    _INTERVAL.DAY: 86_400_000_000,
    _INTERVAL.HOUR: 3_600_000_000,
    _INTERVAL.MINUTE: 60_000_000,
    _INTERVAL.SECOND: 1,
}
_DIGITS_OF_A_NANOSECOND = 9

_PLAIN = [
    (spark_types.NullType, pa.null()),
    (spark_types.BooleanType, pa.bool_()),
    (spark_types.ByteType, pa.int8()),
    (spark_types.ShortType, pa.int16()),
    (spark_types.IntegerType, pa.int32()),
    (spark_types.LongType, pa.int64()),
    (spark_types.FloatType, pa.float32()),
    (spark_types.DoubleType, pa.float64()),
    (spark_types.StringType, pa.string()),
    (spark_types.CharType, pa.string()),
    (spark_types.VarcharType, pa.string()),
    (spark_types.BinaryType, pa.binary()),
    (spark_types.DateType, pa.date32()),
    (spark_types.TimestampType, pa.timestamp("us", "UTC")),
    (spark_types.TimestampNTZType, pa.timestamp("us")),
    (spark_types.DayTimeIntervalType, pa.duration("us")),
]
if hasattr(spark_types, "VariantType"):  # since Spark 4.0
    _PLAIN.append((spark_types.VariantType, VARIANT_IN_RAY))
if hasattr(spark_types, "TimeType"):  # since Spark 4.1
    _PLAIN.append((spark_types.TimeType, pa.time64("ns")))


def plainly_named(frame: Any) -> Any:
    """Renames the columns to c0, c1 and so on, since `mapInArrow` misreads dots and backticks."""
    return frame.toDF(*(f"c{place}" for place in range(len(frame.schema))))


def arrow_schema(function: str, schema: spark_types.StructType) -> pa.Schema:
    """`function` is the name of the public function, for error messages."""
    if not schema.fields:
        raise ColumnError(f"{function} needs a DataFrame with at least one column.")
    fields = []
    refused = repeated_columns(schema.names)
    for field in schema:
        try:
            fields.append((field.name, arrow_type(field.dataType)))
        except TypeError as error:
            refused[field.name] = str(error)
    refuse(function, refused)
    return pa.schema(fields)


def spark_schema(schema: pa.Schema) -> spark_types.StructType:
    """`schema` must hold only wire types (see `remote.conversion`)."""
    fields, refused = [], {}
    for field in schema:
        try:
            fields.append(spark_types.StructField(field.name, spark_type(field.type)))
        except TypeError as error:
            refused[field.name] = str(error)
    refuse("to_spark", refused)
    return spark_types.StructType(fields)


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """One schema for blocks whose types Ray Data inferred separately."""
    fields = defaultdict(list)
    for field in itertools.chain.from_iterable(schemas):
        fields[field.name].append(field)
    columns, refused = [], {}
    for name, found in fields.items():
        try:
            columns.append((name, settled_type(found)))
        except ValueError as error:
            refused[name] = str(error)
    refuse("to_spark", refused)
    return pa.schema(columns)


def with_old_types(schema: pa.Schema, old: Mapping[str, pa.DataType]) -> pa.Schema:
    """Gives a column that holds only nulls or empty lists the type that it had in Spark."""
    return pa.schema([(it.name, wire_type(filled(it.type, old.get(it.name)))) for it in schema])


def with_non_null_elements(schema: pa.Schema, names: Collection[str]) -> pa.Schema:
    """Declares that the arrays of numbers in these columns hold no null.

    Spark reads such arrays a third faster.
    """
    fields = []
    for field in schema:
        element = field.type.value_type if pa.types.is_list(field.type) else pa.null()
        if field.name in names and is_number(element):
            fields.append(field.with_type(pa.list_(pa.field("element", element, nullable=False))))
        else:
            fields.append(field)
    return pa.schema(fields)


def refuse(function: str, reasons: Mapping[str, str]) -> None:
    """Raises ColumnError if there are any `reasons`, which are given by column name."""
    if reasons:
        columns = "; ".join(f"column {name!r}: {reason}" for name, reason in reasons.items())
        raise ColumnError(f"{function} cannot move {columns}. Convert, rename or drop it first.")


def arrow_type(source: spark_types.DataType) -> pa.DataType:
    if isinstance(source, spark_types.UserDefinedType):
        # By name: importing pyspark.ml is slow, and it and pyspark.mllib each have one.
        is_vector = type(source).__name__ == "VectorUDT"
        return pa.list_(pa.float64()) if is_vector else arrow_type(source.sqlType())
    if isinstance(source, spark_types.DecimalType):
        return pa.decimal128(source.precision, source.scale)
    if isinstance(source, spark_types.ArrayType):
        return pa.list_(arrow_type(source.elementType))
    if isinstance(source, spark_types.MapType):
        return pa.map_(arrow_type(source.keyType), arrow_type(source.valueType))
    if isinstance(source, spark_types.StructType):
        require_distinct_fields(source.names)
        return pa.struct([(field.name, arrow_type(field.dataType)) for field in source])
    for spark_class, plain in _PLAIN:
        if isinstance(source, spark_class):
            return plain
    raise TypeError(f"Ray Data has no type for {source.simpleString()}")


def spark_type(source: pa.DataType) -> spark_types.DataType:
    if pa.types.is_decimal(source):
        return spark_types.DecimalType(source.precision, source.scale)
    if pa.types.is_map(source):
        return spark_types.MapType(spark_type(source.key_type), spark_type(source.item_type))
    if pa.types.is_list(source):
        return spark_types.ArrayType(spark_type(source.value_type), source.value_field.nullable)
    if is_variant(source):
        source = VARIANT_IN_RAY
    elif pa.types.is_struct(source):
        return spark_types.StructType(
            [spark_types.StructField(field.name, spark_type(field.type)) for field in source]
        )
    for spark_class, plain in _PLAIN:
        if source == plain:
            return spark_class()
    name = "variant" if is_variant(source) else source
    raise TypeError(f"this version of Spark has no type for {name}")


def with_original_details(
    plain: spark_types.StructType,
    origins: Mapping[str, spark_types.DataType],
    granularities: Mapping[Path, int],
    path: Path = (),
) -> spark_types.StructType:
    """Gives each field the details of the Spark type that it had before, if its values still fit.

    `origins` has those types by column name. `granularities` has the greatest common divisor of the
    intervals or times at each path.
    """
    detailed = spark_types.StructType()
    for field in plain:
        origin = origins.get(field.name)
        detailed.add(
            field.name, _with_details_of(field.dataType, origin, granularities, (*path, field.name))
        )
    return detailed


def _with_details_of(
    plain: Any, origin: Any, granularities: Mapping[Path, int], path: Path
) -> spark_types.DataType:
    if type(origin) is not type(plain):
        return plain
    if isinstance(plain, spark_types.StructType):
        return with_original_details(
            plain, {it.name: it.dataType for it in origin}, granularities, path
        )
    if isinstance(plain, spark_types.ArrayType):
        return spark_types.ArrayType(
            _with_details_of(plain.elementType, origin.elementType, granularities, path)
        )
    if isinstance(plain, spark_types.MapType):
        return spark_types.MapType(
            _with_details_of(plain.keyType, origin.keyType, granularities, path),
            _with_details_of(plain.valueType, origin.valueType, granularities, path),
        )
    if unit := granularity(origin):
        return plain if granularities.get(path, 0) % unit else origin
    return origin if isinstance(plain, spark_types.StringType) else plain


def granularity(kind: Any) -> int:
    """The step between an interval's or a time's values, in Arrow's unit. 0 for other types."""
    if isinstance(kind, _INTERVAL):
        return _MICROSECONDS[kind.endField]
    if kind.typeName() == "time":
        return int(10 ** (_DIGITS_OF_A_NANOSECOND - kind.precision))
    return 0
