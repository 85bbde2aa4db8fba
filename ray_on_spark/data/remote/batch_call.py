"""One call of a user's function on a batch: what it is shown, and its result as an Arrow block."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from ray.data.block import BlockAccessor

from ray_on_spark.data.remote.arrow_values import UNCONVERTIBLE, row_lengths
from ray_on_spark.data.remote.column_facts import is_number, tensor_width
from ray_on_spark.data.remote.columns import (
    NOT_ARROW,
    Doubt,
    completed,
    holder_of,
    is_datetime,
    is_fragile,
    is_rebuildable,
    whole,
)
from ray_on_spark.data.remote.returned_values import (
    ROUNDED,
    Rebuilder,
    as_instants,
    first_value,
    fit,
    is_instant,
    is_rounded,
    is_wall_clock,
    untyped_if_blank,
)
from ray_on_spark.data.remote.row_matching import match_rows
from ray_on_spark.data.remote.watching import RoundedArray, WatchedDict, unwatched

ZONE_UNKNOWN = (
    "it is new and has no time zone, so it becomes timestamp_ntz, but NumPy showed the instants "
    "beside it as times in UTC"
)

_EXACT_IN_PANDAS = (pd.ArrowDtype, pd.DatetimeTZDtype, pd.Int64Dtype)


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
        self._asked: set[str] = set()
        self._shown: dict[str, Any] = {}  # stays empty for a frame
        self._rounded = [name for name, source in self._sources.items() if is_rounded(source)]
        batch = BlockAccessor.for_block(pa.table(self._sources)).to_batch_format(batch_format)
        show = self._as_frame if isinstance(batch, pd.DataFrame) else self._as_arrays
        self._as_objects = {name for name, values in batch.items() if _holds_objects(values)}
        self.batch = show(batch, writable)

    def _as_frame(self, frame: pd.DataFrame, writable: bool) -> pd.DataFrame:
        frame = frame.copy() if writable else frame
        for name in self._rounded:
            if _is_numpy(frame[name].dtype):  # older releases of Ray
                frame[name] = pd.array(self._sources[name].to_pylist())
        self._rounded = []
        self._as_numpy = {name for name, kind in frame.dtypes.items() if _is_numpy(kind)}
        return frame

    def _as_arrays(self, arrays: Mapping[str, Any], writable: bool) -> WatchedDict:
        self._shown = {name: it.copy() if writable else it for name, it in arrays.items()}
        for name in self._rounded:
            self._shown[name] = watched = self._shown[name].view(RoundedArray)
            watched.on_arithmetic = functools.partial(self._doubt, name, ROUNDED)
        self._as_numpy = set(arrays)
        return WatchedDict(self._shown, self._asked)

    def block_of(self, result: Any) -> Any:
        """What Ray would refuse, or has no need to convert, is left as it is."""
        asked = set(self._asked)
        if isinstance(result, pa.Table):
            names, returned = result.column_names, [self._before_arrow(it) for it in result.columns]
        elif isinstance(result, pd.DataFrame | Mapping):
            names, returned = list(result.keys()), [it for _, it in result.items()]
        else:
            return result
        given = dict(zip(names, returned, strict=True))
        is_frame = any(isinstance(it, pd.Series) for it in given.values())
        columns = {
            name: it.to_numpy() if isinstance(it, pd.Series) and _is_numpy(it.dtype) else it
            for name, it in given.items()
        }
        if not columns or not all(_is_column(*it) for it in columns.items()):
            return result
        if len({len(it) for it in columns.values()}) > 1 or len(columns) != len(names):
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
        self._doubt_rounded_inputs(built, columns, asked)
        left = [name for name, column in built.items() if column is None]
        rest = {name: unwatched(columns[name]) for name in left}
        if isinstance(result, pa.Table):
            built |= {name: result[name] for name in left}
        elif isinstance(result, pd.DataFrame):
            # Older releases of Ray make tensors only from lists.
            lists = {name: list(it) for name, it in rest.items() if _holds_arrays(it)}
            if lists and (tensors := completed(dict.fromkeys(lists), lists)) is not None:
                built |= {name: tensors[name] for name in lists}
            rest = result[[name for name in left if built[name] is None]]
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
        if isinstance(getattr(values, "dtype", None), _EXACT_IN_PANDAS):
            return pa.array(values)
        if isinstance(getattr(values, "dtype", None), pd.StringDtype) and name in self._sources:
            return fit(pa.array(values), self._sources[name].type)
        if not (isinstance(values, list) or (isinstance(values, np.ndarray) and values.ndim == 1)):
            return None
        origin, doubt = self._origin(name, values), functools.partial(self._doubt, name)
        is_shown = origin is not None and values is self._shown.get(origin)
        values = _in_arrows_units(unwatched(values))
        try:
            if origin is None:
                return self._new_column(values, is_frame, asked, rows, doubt)
            source = self._sources[origin]
            if not is_rebuildable(source.type) or self._is_tensor(origin, values, rows):
                return None
            if is_shown and not values.flags.writeable and values.dtype != object:
                return source
            numbers = None
            if _may_show_nan(source):
                numbers = np.arange(self._rows) if is_shown else rows()
            rebuilder = Rebuilder(doubt, origin in self._as_numpy, is_frame)
            column = rebuilder.rebuild(values, source, numbers)
        except UNCONVERTIBLE:
            return None
        may_be_made = not is_shown and (origin in asked or origin not in self._as_objects)
        return untyped_if_blank(column) if may_be_made and _holds_objects(values) else column

    def _before_arrow(self, column: pa.ChunkedArray) -> Any:
        """As it was when the function made a table of it, where it may have lost its meaning."""
        if not self._as_numpy:
            return column
        if is_wall_clock(column.type) or (
            pa.types.is_floating(column.type) and not column.null_count
        ):
            return column.to_numpy()
        is_guessed = pa.types.is_decimal(column.type) or pa.types.is_null(column.type)
        return column.to_pylist() if is_guessed else column

    def _doubt_rounded_inputs(
        self, built: Mapping[str, Any], returned: Mapping[str, Any], asked: set[str]
    ) -> None:
        """A function that asked for no column by name may have read any."""
        for rounded in (it for it in self._rounded if it in asked or not asked):
            for name, column in built.items():
                origin = self._origin(name, returned[name])
                if origin is None or (asked and not _has_only(column, self._sources[origin])):
                    why = f"it may be made from column {rounded!r}, and {ROUNDED}"
                    self._doubt(name, ROUNDED if name == rounded else why)

    def _origin(self, name: str, values: Any) -> str | None:
        """The source column that these values are, even under another name."""
        for candidate in sorted(self._shown, key=lambda it: it != name):
            if values is self._shown[candidate]:
                return candidate
        if name in self._sources:
            return name
        nested = (it for it in self._shown if pa.types.is_nested(self._sources[it].type))
        return holder_of(values, {it: self._shown[it] for it in nested})

    def _is_tensor(self, origin: str, values: Any, rows: Callable[[], Any]) -> bool:
        """Ray makes tensors of these, which later steps may count on."""
        source = self._sources[origin]
        if not (_holds_arrays(values) and pa.types.is_list(source.type)):
            return False
        if origin in self._tensors and tensor_width(source) > 0:
            return True
        shapes = {getattr(cell, "shape", None) for cell in values}
        if len(shapes) > 1 or not is_number(source.type.value_type) or source.flatten().null_count:
            return False
        # Padded or cut to one length, rather than picked from rows that had that length.
        lengths = row_lengths(source)[slice(None) if rows() is None else rows()]
        differs = np.all if rows() is None else np.any
        return bool(values[0].size and differs(lengths != values[0].size))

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
        if is_wall_clock(given.type):
            if any(is_instant(it.type) for it in inputs):
                if not any(_may_tell_wall_clock(it.type) for it in inputs):
                    return as_instants(given)
                doubt(ZONE_UNKNOWN)
            elif not inputs and any(is_instant(it.type) for it in shown.values()):
                doubt(ZONE_UNKNOWN)
        if not pa.types.is_floating(given.type):
            return given
        inputs = [it for it in inputs or shown.values() if is_number(it.type)]
        if is_frame and not self._shown:
            return pa.array(values, from_pandas=True)  # pandas has NaN for missing
        numbers = rows() if any(it.null_count for it in inputs) else None
        return Rebuilder(doubt, True, is_frame).with_nulls(given, inputs, numbers)


def _is_column(name: Any, values: Any) -> bool:
    is_array = hasattr(values, "__array__") and getattr(values, "ndim", 1) > 0
    return isinstance(name, str) and (is_array or isinstance(values, list))


def _may_show_nan(source: pa.Array) -> bool:
    if pa.types.is_floating(source.type) and pc.any(pc.is_nan(source)).as_py():
        return True
    return pa.types.is_nested(source.type) or (is_number(source.type) and source.null_count > 0)


def _may_tell_wall_clock(kind: pa.DataType) -> bool:
    return is_wall_clock(kind) or pa.types.is_date(kind) or pa.types.is_string(kind)


def _holds_arrays(values: Any) -> bool:
    return _holds_objects(values) and isinstance(first_value(values), np.ndarray)


def _holds_objects(values: Any) -> bool:
    return isinstance(values, list) or getattr(values, "dtype", None) == np.dtype(object)


def _has_only(column: Any, source: pa.Array) -> bool:
    """Whether each of its values is one of the source's. Nested ones are taken on trust."""
    if pa.types.is_nested(source.type) or not is_rebuildable(source.type):
        return True
    if column is None or column.type != source.type:
        return column is not None and column.null_count == len(column)
    return pa.types.is_null(source.type) or pc.is_in(column, source).false_count == 0


def _in_arrows_units(values: Any) -> Any:
    is_coarse = str(getattr(values, "dtype", "")) in ("datetime64[h]", "datetime64[m]")
    return values.astype("datetime64[s]") if is_coarse else values


def _is_numpy(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype)
