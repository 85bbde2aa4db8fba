"""Fits Arrow data to a schema that the user declared, or says which value does not fit.

A declared field carries the limits that Arrow's types lack in its metadata, where `declared_schema`
puts them.
"""

import reprlib
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ray_on_spark.data.remote.conversion.arrow_types import (
    VARIANT_MARK,
    is_variant,
    repeated,
    wire_type,
)
from ray_on_spark.data.remote.conversion.arrow_values import (
    conform,
    group,
    is_vector,
    map_as_list,
    map_entries,
    row_lengths,
    struct_of,
)
from ray_on_spark.data.remote.conversion.exact_casts import cast_exactly

# Keys of a declared field's metadata.
SPARK_NAME = b"spark"  # the type as the user knows it
MAX_LENGTH = b"length"  # of text, in characters
GRANULARITY = b"step"  # an interval or a time is a multiple of this, in its unit
READS_UTC = b"utc"  # a time with no zone is taken as one in UTC

Place = tuple[str, ...]  # a column's name, then the fields, elements, keys or values inside it


def fit_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The declared columns in their order, with wire types. ValueError if one does not fit."""
    check_names(batch.schema.names, schema.names, ())
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    fitted = [fit_column(columns[field.name], field, (field.name,)) for field in schema]
    # Arrow takes a variant and a struct for equal, so the arrays' own types will not do.
    plain = pa.schema([(field.name, wire_type(field.type)) for field in schema])
    return pa.RecordBatch.from_arrays(fitted, schema=plain)


def takes_any_value(schema: pa.Schema) -> bool:
    """Whether a batch that has the schema's names and types needs no further check."""
    return not any(map(_is_strict, schema))


def check_names(found: Sequence[str], declared: Sequence[str], place: Place) -> None:
    """Raises unless the columns, or the fields at `place`, are the declared ones in some order."""
    if found == declared:
        return
    problems = [f"{name!r} is there twice" for name in repeated(found)]
    problems += [f"{name!r} is missing" for name in declared if name not in found]
    problems += [f"{name!r} is not declared" for name in found if name not in declared]
    if problems:
        parts = f"the fields of {_describe_place(place)}" if place else "the columns"
        raise ValueError(
            f"{parts} do not match the schema: {', '.join(problems)}. "
            "Change the schema or the data, so that both have the same names"
        )


def misfit(field: pa.Field, place: Place, reason: str) -> ValueError:
    """The error for values that do not fit the declared field."""
    kind = (field.metadata or {}).get(SPARK_NAME, b"").decode() or field.type
    return ValueError(f"{_describe_place(place)} does not fit {kind}: {reason}")


def fit_column(array: pa.Array, field: pa.Field, place: Place, parent_nulls: int = 0) -> pa.Array:
    """`parent_nulls` of the array's nulls are there only because the struct around them is null."""
    target, source = wire_type(field.type), array.type
    is_encoded = pa.types.is_dictionary(source) or pa.types.is_run_end_encoded(source)
    if is_encoded or isinstance(source, pa.BaseExtensionType):
        try:
            array = conform(array, wire_type(source))
        except (TypeError, pa.ArrowException) as error:
            raise misfit(field, place, str(error)) from None
    if not field.nullable and array.null_count > parent_nulls:
        raise misfit(field, place, "it holds a null, and is declared NOT NULL")
    if array.null_count == len(array):
        return conform(pa.nulls(len(array)), target)
    if array.type == target and not _has_limits(field):
        return conform(array, target)
    if pa.types.is_struct(target):
        return _fit_struct(array, field, target, place)
    if pa.types.is_nested(target):
        return _fit_list_or_map(array, field, target, place)
    try:
        return _fit_leaf(array, field)
    except (TypeError, pa.ArrowNotImplementedError) as error:
        raise misfit(field, place, str(error)) from None
    except ValueError:
        raise misfit(field, place, f"it holds {_first_misfit(array, field)}") from None


def _fit_struct(array: pa.Array, field: pa.Field, target: pa.DataType, place: Place) -> pa.Array:
    if not pa.types.is_struct(array.type):
        raise misfit(field, place, f"it holds {array.type}")
    names = [it.name for it in array.type]
    children = dict(zip(names, array.flatten(), strict=True))
    if is_variant(target) and VARIANT_MARK in names:
        names.remove(VARIANT_MARK)
    check_names(names, [it.name for it in target], place)
    fitted = [
        fit_column(children[it.name], it, (*place, it.name), array.null_count) for it in field.type
    ]
    return struct_of(fitted, target, nulls_of=array)


def _fit_list_or_map(
    array: pa.Array, field: pa.Field, target: pa.DataType, place: Place
) -> pa.Array:
    is_map = pa.types.is_map(target)
    if is_vector(array.type):
        array = conform(array, pa.list_(pa.float64()))
    is_list = hasattr(array.type, "value_field") and not pa.types.is_map(array.type)
    if not (pa.types.is_map(array.type) if is_map else is_list):
        raise misfit(field, place, f"it holds {array.type}")
    if is_map:
        array = map_as_list(array)
        keys, items = array.flatten().flatten()
        values = map_entries(
            fit_column(keys, field.type.key_field, (*place, "key")),
            fit_column(items, field.type.item_field, (*place, "value")),
        )
    else:
        values = fit_column(array.flatten(), field.type.value_field, (*place, "element"))
    return group(values, row_lengths(array), target, nulls_of=array)


def _fit_leaf(array: pa.Array, field: pa.Field) -> pa.Array:
    limits = field.metadata or {}
    if READS_UTC in limits and pa.types.is_timestamp(array.type):
        array = array.view(pa.timestamp(array.type.unit, "UTC"))
    fitted = cast_exactly(array, field.type)
    if MAX_LENGTH in limits:
        longest = pc.max(pc.utf8_length(fitted)).as_py() or 0
        if longest > int(limits[MAX_LENGTH]):
            raise ValueError("too long")
    if GRANULARITY in limits:
        ticks = fitted.drop_null().view(pa.int64()).to_numpy()
        if (ticks % int(limits[GRANULARITY])).any():
            raise ValueError("too fine")
    return fitted


def _first_misfit(array: pa.Array, field: pa.Field) -> str:
    """Finds the first value that does not fit, by bisection, and describes it."""
    while len(array) > 1:
        half = len(array) // 2
        try:
            _fit_leaf(array[:half], field)
            array = array[half:]
        except ValueError:
            array = array[:half]
    try:
        value = array[0].as_py()
    except (ValueError, OverflowError):
        return f"a {array.type} value that would change"
    return reprlib.repr(value) if isinstance(value, str) else str(value)


def _has_limits(field: pa.Field) -> bool:
    """Whether a value of the right Arrow type can still be wrong, other than by being null."""
    kind = field.type
    if pa.types.is_map(kind):
        return _has_limits(kind.key_field) or _is_strict(kind.item_field)
    if any(_is_strict(kind.field(number)) for number in range(kind.num_fields)):
        return True
    return not {MAX_LENGTH, GRANULARITY}.isdisjoint(field.metadata or ())


def _is_strict(field: pa.Field) -> bool:
    return not field.nullable or _has_limits(field)


def _describe_place(place: Place) -> str:
    inside = f" at {'.'.join(place)}" if len(place) > 1 else ""
    return f"column {place[0]!r}{inside}"
