"""The wire types: the Arrow types in which rows travel between the engines.

Each Spark type has exactly one, and all of them are nullable.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

import pyarrow as pa

_Name = TypeVar("_Name")

_MAX_PRECISION = 38
_FIXED_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2", "arrow.fixed_shape_tensor")
_RAGGED_TENSOR = "ray.data.arrow_variable_shaped_tensor"
_PICKLED = "ray.data.arrow_pickled_object"

# Spark tells a variant from a struct by metadata, which Arrow's comparisons ignore and a Python
# dict cannot carry. So in Ray a variant has a third field, always null, whose name marks it.
VARIANT_MARK = "__variant__"
VARIANT_IN_RAY = pa.struct(
    [("value", pa.binary()), ("metadata", pa.binary()), (VARIANT_MARK, pa.null())]
)
_VARIANT_IN_SPARK = pa.struct(
    [("value", pa.binary()), pa.field("metadata", pa.binary(), metadata={"variant": "true"})]
)

# By name, since PyArrow 15 lacks the view types.
_PLAIN = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int8": pa.int8(),
    "int16": pa.int16(),
    "int32": pa.int32(),
    "int64": pa.int64(),
    "uint8": pa.int16(),
    "uint16": pa.int32(),
    "uint32": pa.int64(),
    "uint64": pa.decimal128(20, 0),
    "halffloat": pa.float32(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "large_string": pa.string(),
    "string_view": pa.string(),
    "binary": pa.binary(),
    "large_binary": pa.binary(),
    "binary_view": pa.binary(),
    "fixed_size_binary": pa.binary(),
    "date32": pa.date32(),
    "date64": pa.date32(),
    "time32": pa.time64("ns"),
    "time64": pa.time64("ns"),
    "duration": pa.duration("us"),
}


def wire_type(source: pa.DataType) -> pa.DataType:
    """The wire type that holds the values of `source`. Raises TypeError if there is none."""
    if isinstance(source, pa.BaseExtensionType):
        return _extension_wire_type(source)
    if pa.types.is_dictionary(source) or pa.types.is_run_end_encoded(source):
        return wire_type(source.value_type)
    if pa.types.is_map(source):
        return pa.map_(wire_type(source.key_type), wire_type(source.item_type))
    if is_variant(source):
        return _VARIANT_IN_SPARK
    if pa.types.is_struct(source):
        require_distinct_fields(field.name for field in source)
        return pa.struct([(field.name, wire_type(field.type)) for field in source])
    if hasattr(source, "value_field"):  # every kind of list
        return pa.list_(wire_type(source.value_type))
    if pa.types.is_timestamp(source):
        return pa.timestamp("us", "UTC" if source.tz else None)
    if pa.types.is_decimal(source):
        scale = max(source.scale, 0)
        precision = max(source.precision - source.scale, 0) + scale
        if precision > _MAX_PRECISION:
            raise TypeError(f"{source} exceeds Spark's {_MAX_PRECISION} digits")
        return pa.decimal128(precision, scale)
    if (plain := _PLAIN.get(str(source).partition("[")[0])) is not None:
        return plain
    raise TypeError(f"Spark has no type for {source}")


def _extension_wire_type(source: pa.DataType) -> pa.DataType:
    if source.extension_name == _PICKLED:
        raise TypeError(
            "it holds Python objects that Arrow has no type for (a new map, or times beside a "
            'null, can become such objects unless batch_format is "pyarrow")'
        )
    if source.extension_name == "arrow.bool8":
        return pa.bool_()
    if not is_tensor(source):
        return wire_type(source.storage_type)
    order = list(getattr(source, "permutation", None) or [])
    if order != sorted(order):
        raise TypeError("it holds tensors with permuted dimensions")
    if is_ragged_tensor(source):
        flat, dimensions = source.storage_type["data"].type, source.ndim
    else:
        flat, dimensions = source.storage_type, len(source.shape)
    nested = wire_type(flat.value_type)
    for _ in range(dimensions):
        nested = pa.list_(nested)
    return nested


def is_variant(source: pa.DataType) -> bool:
    """Whether the type is a variant, in the form of either engine."""
    if not pa.types.is_struct(source):
        return False
    names = sorted(field.name for field in source)
    if names == ["metadata", "value"]:
        return (source["metadata"].metadata or {}).get(b"variant") == b"true"
    return names == [VARIANT_MARK, "metadata", "value"]


def is_tensor(source: pa.DataType) -> bool:
    return getattr(source, "extension_name", None) in (*_FIXED_TENSORS, _RAGGED_TENSOR)


def is_ragged_tensor(source: pa.DataType) -> bool:
    return getattr(source, "extension_name", None) == _RAGGED_TENSOR


def wire_schema(source: pa.Schema) -> tuple[pa.Schema, dict[str, str]]:
    """The columns that have a wire type, and for each of the others the reason why not."""
    fields = []
    refused = repeated_columns(source.names)
    for field in source:
        try:
            fields.append((field.name, wire_type(field.type)))
        except TypeError as error:
            refused[field.name] = str(error)
    return pa.schema(fields), refused


def repeated_columns(names: Iterable[str]) -> dict[str, str]:
    """The names that occur more than once, each with the reason why it is refused."""
    return dict.fromkeys(repeated(names), "more than one column has this name")


def require_distinct_fields(names: Iterable[str]) -> None:
    if twice := repeated(names):
        raise TypeError(f"its struct has more than one field named {twice[0]!r}")


def repeated(names: Iterable[_Name]) -> list[_Name]:
    return [name for name, count in Counter(names).items() if count > 1]
