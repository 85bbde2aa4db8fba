"""A block's columns on their way to and from a user's function, by batch or by row."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor

from ray_on_spark.data.remote.arrow_values import UNCONVERTIBLE
from ray_on_spark.data.remote.returned_values import first_value

NOT_ARROW = "another column that the function returned has no Arrow type, so Ray kept no types"

Doubt = Callable[[str, str], None]  # takes a column's name and the reason


def completed(built: Mapping[str, pa.Array | None], rest: Any) -> pa.Table | None:
    """Ray converts `rest`, which has the columns that are None. None if Arrow cannot hold them."""
    converted = {}
    if any(column is None for column in built.values()):
        try:
            converted = BlockAccessor.for_block(BlockAccessor.batch_to_block(rest)).to_arrow()
        except UNCONVERTIBLE:
            return None
    return pa.table({name: converted[name] if it is None else it for name, it in built.items()})


def holder_of(values: Any, columns: Mapping[str, Any]) -> str | None:
    """The one of `columns` that holds the very object that `values` begins with."""
    sample = first_value(values)
    if not isinstance(sample, list | dict | np.ndarray):
        return None
    return next((name for name, it in columns.items() if any(c is sample for c in it)), None)


def whole(column: pa.ChunkedArray) -> Any:
    """In one piece. A slice is copied: NumPy would otherwise heed nulls that lie outside it."""
    if not is_rebuildable(column.type):
        return column
    if column.num_chunks == 1 and not pa.types.is_nested(column.type):
        return column.chunk(0)
    try:
        joined = pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])
    except pa.ArrowInvalid:  # over 2 GiB
        return column
    try:
        joined.validate()
    except pa.ArrowInvalid:  # older Ray and PyArrow can mark a nested map's keys as maybe null
        return pa.array(column.to_pylist(), column.type)
    return joined


def is_datetime(value: Any) -> bool:
    return hasattr(value, "tzinfo") and hasattr(value, "date")


def is_rebuildable(kind: pa.DataType) -> bool:
    """Not what only Ray makes, such as tensors and pickled objects."""
    plain = (pa.types.is_list, pa.types.is_large_list, pa.types.is_map, pa.types.is_struct)
    if pa.types.is_nested(kind) and any(check(kind) for check in plain):
        return all(map(is_rebuildable, _children(kind)))
    special = isinstance(kind, pa.BaseExtensionType) or pa.types.is_dictionary(kind)
    return not (special or pa.types.is_nested(kind))


def is_fragile(kind: pa.DataType) -> bool:
    """Whether Ray's own conversions may change a column of this type."""
    return kind not in (pa.string(), pa.binary(), pa.bool_())


def _children(kind: pa.DataType) -> Iterator[pa.DataType]:
    return (kind.field(number).type for number in range(kind.num_fields))
