"""Rewrites Arrow data into the wire types, sharing buffers wherever the layout allows."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_on_spark.data.remote.conversion.arrow_types import is_ragged_tensor, is_tensor

UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)  # raised by `pa.array`

_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_SPARSE = 0


def wire_batches(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, most_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Gives Spark's batches the names and types of `schema`, and cuts those that are too large."""
    for batch in batches:
        named = pa.RecordBatch.from_arrays(batch.columns, names=schema.names)
        for piece in pieces(named, most_bytes):
            yield conform_batch(piece, schema)


def conform_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Gives a batch the wire schema `schema`. Columns match by name, and a missing one is null."""
    present = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns = []
    for field in schema:
        try:
            column = present[field.name] if field.name in present else pa.nulls(batch.num_rows)
            columns.append(conform(column, field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise ValueError(f"column {field.name!r} does not fit {field.type}: {error}") from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def conform(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Gives an array the wire type `target`."""
    # Nested arrays are rebuilt, not cast: a cast rejects the nulls that Spark leaves in the
    # required fields of a null struct, and cannot reach a tensor inside a struct.
    source = array.type
    if is_tensor(source):
        return conform(_tensors_as_lists(array), target)
    if isinstance(source, pa.BaseExtensionType):
        return conform(array.storage, target)
    if not len(array):
        return pa.array([], target)
    if source == target and not _has_empty_part(array):
        return array
    if array.null_count == len(array) and source != target:
        return pa.nulls(len(array), target)
    if pa.types.is_dictionary(source):
        return conform(array.dictionary, target).take(array.indices)
    if pa.types.is_run_end_encoded(source):
        return conform(pc.run_end_decode(array), target)
    if pa.types.is_struct(target):
        return _conform_struct(array, target)
    if pa.types.is_map(target):
        entries = map_as_list(array)
        keys, items = entries.flatten().flatten()
        pairs = map_entries(conform(keys, target.key_type), conform(items, target.item_type))
        return group(pairs, row_lengths(entries), target, nulls_of=array)
    if pa.types.is_list(target):
        if is_vector(source):
            return _densify(array)
        values = conform(array.flatten(), target.value_type)
        return group(values, row_lengths(array), target, nulls_of=array)
    if getattr(source, "unit", None) == "ns" and getattr(target, "unit", None) == "us":
        return _floor_to_microseconds(array).view(target)
    if pa.types.is_date64(source):
        return array.cast(target, safe=False)  # drops only a time of day
    if pa.types.is_float16(source):
        widened = array.to_numpy(zero_copy_only=False).astype(np.float32)
        return pa.array(widened, mask=_flags(array.is_null())).cast(target)
    if pa.types.is_integer(source) and pa.types.is_decimal(target):
        return array.cast(pa.decimal128(20, 0)).cast(target)
    return array.cast(target)


def pieces(batch: pa.RecordBatch, limit: int) -> Iterator[pa.RecordBatch]:
    """Slices of about `limit` bytes at most, counting sparse vectors at their dense size."""
    size = batch.nbytes + sum(_dense_bytes(column) for column in batch.columns)
    step = max(1, batch.num_rows * limit // max(size, 1))
    for start in range(0, batch.num_rows, step):
        yield batch.slice(start, step)


def _has_empty_part(array: pa.Array) -> bool:
    """Spark writes no offsets for an empty array, and Ray 2.37 cannot store such an array."""
    if pa.types.is_struct(array.type):
        return any(_has_empty_part(array.field(it)) for it in range(array.type.num_fields))
    if pa.types.is_map(array.type) or pa.types.is_list(array.type):
        return not len(array.values) or _has_empty_part(array.values)
    return False


def _conform_struct(array: pa.Array, target: pa.DataType) -> pa.Array:
    present = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
    children = [
        conform(present.get(field.name, pa.nulls(len(array))), field.type) for field in target
    ]
    return struct_of(children, target, nulls_of=array)


def struct_of(children: list[pa.Array], target: pa.DataType, nulls_of: pa.Array) -> pa.Array:
    """A struct array that is null wherever `nulls_of` is."""
    return pa.Array.from_buffers(target, len(nulls_of), [_validity(nulls_of)], children=children)


def map_entries(keys: pa.Array, items: pa.Array) -> pa.Array:
    # Arrow aborts the process on a null key. PyArrow 15 also does if the nulls are not counted yet.
    if keys.null_count:
        raise pa.ArrowInvalid("a map has a null key")
    kind = pa.map_(keys.type, items.type)
    return pa.StructArray.from_arrays([keys, items], fields=[kind.key_field, kind.item_field])


def map_as_list(array: pa.Array) -> pa.Array:
    """The same buffers as a list of key-value structs, which Arrow's list functions accept."""
    entries = array.values
    return pa.Array.from_buffers(
        pa.list_(entries.type),
        len(array),
        array.buffers()[:2],
        offset=array.offset,
        children=[entries],
    )


def _tensors_as_lists(array: pa.Array) -> pa.Array:
    storage = array.storage
    valid = _flags(storage.is_valid())
    if is_ragged_tensor(array.type):
        flat, shape_lists = storage.flatten()
        shapes = np.zeros((len(array), array.type.ndim), np.int64)
        shapes[valid] = shape_lists.flatten().to_numpy().reshape(valid.sum(), array.type.ndim)
    else:
        flat = storage
        shapes = np.outer(valid, np.array(array.type.shape, np.int64))
    nested = flat.flatten()
    if not shapes.shape[1]:
        return nested.take(pa.array(valid.cumsum() - 1, mask=~valid))
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        nested = group(nested, lengths, pa.list_(nested.type), None if axis else storage)
    return nested


def is_vector(source: pa.DataType) -> bool:
    """Whether this is how Spark ML stores a vector."""
    return pa.types.is_struct(source) and [field.name for field in source] == _VECTOR_FIELDS


def _densify(vectors: pa.Array) -> pa.Array:
    """Turns Spark ML vectors, sparse or dense, into lists of doubles."""
    kinds, sizes, indices, values = vectors.flatten()
    sparse = _flags(pc.equal(kinds, _SPARSE).fill_null(False))
    stored, counts = values.flatten(), row_lengths(values)
    if not sparse.any():
        return group(stored, counts, pa.list_(pa.float64()), nulls_of=vectors)
    lengths = np.where(sparse, sizes.fill_null(0).to_numpy(), counts)
    positions = np.arange(len(stored)) - np.repeat(counts.cumsum() - counts, counts)
    positions[np.repeat(sparse, counts)] = indices.flatten().to_numpy()
    dense = np.zeros(lengths.sum())
    dense[np.repeat(lengths.cumsum() - lengths, counts) + positions] = stored.to_numpy()
    return group(pa.array(dense), lengths, pa.list_(pa.float64()), nulls_of=vectors)


def _dense_bytes(array: pa.Array) -> int:
    """How much memory the sparse vectors in the array will take once they are dense."""
    if is_vector(array.type) and pa.types.is_int32(array.type["size"].type):
        return 8 * (pc.sum(array.field("size")).as_py() or 0)
    if pa.types.is_struct(array.type):
        return sum(_dense_bytes(child) for child in array.flatten())
    if pa.types.is_map(array.type) or pa.types.is_list(array.type):
        return _dense_bytes(array.values)
    return 0


def _floor_to_microseconds(array: pa.Array) -> pa.Array:
    # Arrow's own cast rounds towards 1970, which would move earlier instants forward.
    nanoseconds = array.view(pa.int64()).fill_null(0).to_numpy()
    return pa.array(nanoseconds // 1000, mask=_flags(array.is_null()))


def group(
    values: pa.Array, lengths: Any, target: pa.DataType, nulls_of: pa.Array | None
) -> pa.Array:
    """A list or map array whose rows take `lengths` consecutive values each."""
    offsets = pa.array(np.concatenate(([0], np.cumsum(lengths, dtype=np.int64))), pa.int32())
    buffers = [None if nulls_of is None else _validity(nulls_of), offsets.buffers()[1]]
    return pa.Array.from_buffers(target, len(lengths), buffers, children=[values])


def row_lengths(lists: pa.Array) -> Any:
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def _validity(array: pa.Array) -> pa.Buffer | None:
    return pc.invert(array.is_null()).buffers()[1] if array.null_count else None


def _flags(booleans: pa.Array) -> Any:
    return booleans.to_numpy(zero_copy_only=False)
