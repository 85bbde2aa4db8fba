"""Questions about a column's type, and about what its values show beyond their type."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_on_spark.data.remote.conversion.arrow_values import map_as_list

Path = tuple[str, ...]  # a column's name, then those of the struct fields that lead to a value
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_list(kind: pa.DataType) -> bool:
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(kind) for check in checks)


def is_instant(kind: pa.DataType) -> bool:
    """Whether it is a timestamp with a zone, as opposed to a time on a wall clock."""
    return bool(pa.types.is_timestamp(kind) and kind.tz)


def holds(kind: pa.DataType, is_wanted: Callable[[pa.DataType], bool]) -> bool:
    """Whether the type, or any type nested in it, satisfies `is_wanted`."""
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return is_wanted(kind) or any(holds(it, is_wanted) for it in inner)


def tensor_width(column: Any) -> int:
    """The length that all of a column's arrays have, if they hold numbers and no null. Else 0."""
    element = column.type.value_type if pa.types.is_list(column.type) else pa.null()
    if not is_number(element):
        return 0
    if column.null_count or pc.list_flatten(column).null_count:
        return 0
    shortest, longest = pc.min_max(pc.list_value_length(column)).as_py().values()
    return int(longest or 0) if shortest == longest else 0


def has_no_null_elements(column: pa.ChunkedArray) -> bool:
    """Whether the column holds arrays or tensors of numbers, and none has a null in it."""
    for chunk in column.chunks:
        lists = getattr(chunk, "storage", chunk)
        numbers = lists.values if isinstance(lists, _LISTS) else pa.nulls(0)
        if not is_number(numbers.type) or numbers.null_count:
            return False
    return True


def add_granularities(batch: pa.RecordBatch, granularities: dict[Path, int]) -> None:
    """Updates the greatest common divisor of the durations or times at each path, in their unit."""
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for path, leaf in _leaves((name,), column):
            if pa.types.is_duration(leaf.type) or pa.types.is_time64(leaf.type):
                found = np.gcd.reduce(leaf.drop_null().view(pa.int64()).to_numpy())
                granularities[path] = math.gcd(granularities.get(path, 0), int(found))


def _leaves(path: Path, array: pa.Array) -> Iterator[tuple[Path, pa.Array]]:
    if pa.types.is_map(array.type):
        array = map_as_list(array)
        for side in array.flatten().flatten():
            yield from _leaves(path, side)
    elif pa.types.is_list(array.type):
        yield from _leaves(path, array.flatten())
    elif pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves((*path, field.name), child)
    else:
        yield path, array
