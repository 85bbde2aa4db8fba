"""One call of a user's function on a batch: what it is shown, and its result as an Arrow block."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from ray.data.block import BlockAccessor

from ray_on_spark.data.remote.column_facts import tensor_width
from ray_on_spark.data.remote.returned_values import (
    ROUNDED,
    Rebuilder,
    as_instants,
    first_value,
    fit,
    is_instant,
    is_number,
    is_rounded,
    is_wall_clock,
)
from ray_on_spark.data.remote.row_matching import match_rows

ZONE_UNKNOWN = (
    "it is new and has no time zone, so it becomes timestamp_ntz, but NumPy showed the instants "
    "beside it as times in UTC"
)
NOT_ARROW = "another column that the function returned has no Arrow type, so Ray kept no types"
UNCONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)

Doubt = Callable[[str, str], None]  # takes a column's name and the reason


class _WatchedBatch(dict):
    """Notes which columns the function asks for, since new columns are made from those."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        super().__init__(columns)
        self.asked: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.asked.add(name)
        return super().__getitem__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class BatchCall:
    def __init__(
        self,
        block: pa.Table,
        batch_format: str,
        writable: bool,
        tensors: Collection[str],
        doubt: Doubt,
    ) -> None:
        """`tensors` names array columns that Ray can hold as tensors without loss."""
        self._sources = {name: whole(block[name]) for name in block.column_names}
        self._rows = block.num_rows
        self._tensors = tensors
        self._doubt = doubt
        batch = BlockAccessor.for_block(pa.table(self._sources)).to_batch_format(batch_format)
        if isinstance(batch, pd.DataFrame):
            self.batch, self._asked = batch.copy() if writable else batch, set()
            self._shown = {}
            self._as_numpy = {name for name, kind in batch.dtypes.items() if _is_numpy(kind)}
        else:
            self._shown = {name: it.copy() if writable else it for name, it in batch.items()}
            self.batch = _WatchedBatch(self._shown)
            self._asked, self._as_numpy = self.batch.asked, set(batch)

    def block_of(self, result: Any) -> Any:
        """What Ray would refuse, or has no need to convert, is left as it is."""
        asked = set(self._asked)
        is_frame = isinstance(result, pd.DataFrame)
        if not (is_frame or isinstance(result, Mapping)):
            return result
        columns = {
            name: it.to_numpy() if is_frame and _is_numpy(it.dtype) else it
            for name, it in result.items()
        }
        if not columns or not all(_is_column(*it) for it in columns.items()):
            return result
        if len({len(it) for it in columns.values()}) > 1 or len(columns) != len(result.keys()):
            return result

        @functools.cache
        def source_rows() -> Any:
            untouched_first = sorted(columns, key=lambda it: columns[it] is not self._shown.get(it))
            pairs = (
                (self._sources[it], columns[it]) for it in untouched_first if it in self._sources
            )
            return match_rows(pairs, self._rows, len(next(iter(columns.values()))))

        built = {
            name: self._column(name, values, is_frame, asked, source_rows)
            for name, values in columns.items()
        }
        left = [name for name, column in built.items() if column is None]
        rest = result[left] if is_frame else {name: columns[name] for name in left}
        block = completed(built, rest)
        if block is None:
            for name in built.keys() & self._sources.keys() - set(left):
                if is_fragile(self._sources[name].type):
                    self._doubt(name, NOT_ARROW)
            return result
        return block

    def _column(
        self, name: str, values: Any, is_frame: bool, asked: set[str], rows: Callable[[], Any]
    ) -> pa.Array | None:
        """None where Ray's own conversion is right."""
        if isinstance(getattr(values, "dtype", None), pd.ArrowDtype):
            return pa.array(values)
        if isinstance(getattr(values, "dtype", None), pd.StringDtype) and name in self._sources:
            return fit(pa.array(values), self._sources[name].type)
        is_flat = isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim == 1)
        origin = self._origin(name, values) if is_flat else None
        if origin is None:
            for column in asked & self._as_numpy if name not in self._sources else ():
                if is_rounded(self._sources[column]):
                    self._doubt(name, f"it may be made from column {column!r}, and {ROUNDED}")
        doubt = functools.partial(self._doubt, name)
        try:
            if not is_flat:
                return None
            if origin is None:
                return self._new_column(values, is_frame, asked, rows, doubt)
            source = self._sources[origin]
            if not is_rebuildable(source.type) or self._is_tensor(origin, values):
                return None
            is_shown = values is self._shown.get(origin)
            if is_shown and not values.flags.writeable and values.dtype != object:
                return source
            numbers = None
            if _may_show_nan(source):
                numbers = np.arange(self._rows) if is_shown else rows()
            rebuilder = Rebuilder(doubt, origin in self._as_numpy, is_frame)
            return rebuilder.rebuild(values, source, numbers)
        except UNCONVERTIBLE:
            return None

    def _origin(self, name: str, values: Any) -> str | None:
        """The source column that these values are, even under another name."""
        for candidate in sorted(self._shown, key=lambda it: it != name):
            if values is self._shown[candidate]:
                return candidate
        if name in self._sources:
            return name
        nested = (it for it in self._shown if pa.types.is_nested(self._sources[it].type))
        return holder_of(values, {it: self._shown[it] for it in nested})

    def _is_tensor(self, origin: str, values: Any) -> bool:
        """Ray makes tensors of these, which later steps may count on."""
        as_arrays = origin in self._tensors and isinstance(first_value(values), np.ndarray)
        return as_arrays and tensor_width(self._sources[origin]) > 0

    def _new_column(
        self,
        values: Any,
        is_frame: bool,
        asked: set[str],
        rows: Callable[[], Any],
        doubt: Callable[[str], None],
    ) -> pa.Array | None:
        sample = first_value(values)
        if not isinstance(sample, float | np.floating | np.datetime64) and not is_datetime(sample):
            return None
        given = pa.array(values)
        shown = {name: self._sources[name] for name in self._as_numpy}
        inputs = [column for name, column in shown.items() if name in asked]
        if is_wall_clock(given.type) and not is_frame:
            if any(is_instant(it.type) for it in inputs):
                if not any(is_wall_clock(it.type) for it in inputs):
                    return as_instants(given)
                doubt(ZONE_UNKNOWN)
            elif not inputs and any(is_instant(it.type) for it in shown.values()):
                doubt(ZONE_UNKNOWN)
        if not pa.types.is_floating(given.type):
            return given
        inputs = [it for it in inputs or shown.values() if is_number(it.type)]
        if is_frame and not self._shown:
            return None  # pandas has NaN for missing
        numbers = rows() if any(it.null_count for it in inputs) else None
        return Rebuilder(doubt, True, is_frame).with_nulls(given, inputs, numbers)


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
        return pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])
    except pa.ArrowInvalid:  # over 2 GiB
        return column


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


def _is_column(name: Any, values: Any) -> bool:
    is_array = hasattr(values, "__array__") and getattr(values, "ndim", 1) > 0
    return isinstance(name, str) and (is_array or isinstance(values, list))


def _children(kind: pa.DataType) -> Iterator[pa.DataType]:
    return (kind.field(number).type for number in range(kind.num_fields))


def _may_show_nan(source: pa.Array) -> bool:
    if pa.types.is_floating(source.type) and pc.any(pc.is_nan(source)).as_py():
        return True
    return pa.types.is_nested(source.type) or (is_number(source.type) and source.null_count > 0)


def _is_numpy(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype)
