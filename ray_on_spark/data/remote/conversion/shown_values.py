"""Shows Arrow columns as NumPy arrays, pandas columns or Python values, with nothing lost."""

import copy
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from ray_on_spark.data.remote.conversion.arrow_types import is_tensor, wire_type
from ray_on_spark.data.remote.conversion.arrow_values import conform, map_as_list, row_lengths
from ray_on_spark.data.remote.conversion.column_facts import is_list, is_number
from ray_on_spark.data.remote.conversion.typed_array import (
    STORED_NAN,
    FloatsWithNan,
    TypedArray,
    is_large,
    joined,
)

# A list whose elements have this name was made from NumPy vectors. Arrow ignores the name when it
# compares types. Vectors of one length are shown as a 2-D array, as Ray shows its tensors.
VECTOR_ELEMENT = "vector"

_PYTHON_NUMBERS = (pa.int64(), pa.float64())

_classes: dict[tuple[type, pa.DataType], Any] = {}


class Typed:
    """A mixin for a Python value that remembers its Arrow type, as long as it is only passed on."""

    __slots__ = ()
    arrow_type: pa.DataType

    def __copy__(self) -> Any:
        return type(self)(self)  # type: ignore[call-arg]

    def __deepcopy__(self, memo: Any) -> Any:
        return type(self)(copy.deepcopy(_plain(self), memo))  # type: ignore[call-arg]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self).__bases__[1], (_plain(self),)  # the unpickler may lack this class

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """Computes as a plain number, since only then does NumPy 2 keep an array's width."""
        return getattr(ufunc, method)(*map(_plain, inputs), **options)


def _typed_class(base: type, arrow_type: pa.DataType) -> Any:
    """The subclass of `base`, such as `int` or `dict`, whose instances have this Arrow type."""
    if (base, arrow_type) not in _classes:
        members: dict[str, Any] = {"__slots__": (), "arrow_type": arrow_type}
        if base is Decimal:  # else a result's digits, and so its type, would vary by batch
            names = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "neg", "abs", "round")
            members |= {it: _keeping_type(it) for it in (*(f"__{n}__" for n in names), "quantize")}
        _classes[base, arrow_type] = type(base.__name__, (Typed, base), members)
    return _classes[base, arrow_type]


def _keeping_type(name: str) -> Any:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        result = getattr(Decimal, name)(self, *args, **options)
        return type(self)(result) if isinstance(result, Decimal) else result

    return method


def _plain(value: Any) -> Any:
    return type(value).__bases__[1](value) if isinstance(value, Typed) else value


@dataclass(frozen=True)
class Viewer:
    """Converts one column at a time. The methods take its name, `column`, for error messages.

    `like_ray` gives Ray Data's containers: a map is a list of pairs, and lists are not stacked into
    a 2-D array.
    """

    like_ray: bool
    writable: bool = True
    # Whether cells are `Typed`. That is of no use if nothing comes back, or a schema is declared.
    types_cells: bool = True
    # Whether 64-bit numbers are too, so that they differ from constants, which may be narrowed.
    types_wide_numbers: bool = False

    def numpy(self, array: Any, column: str) -> Any:
        kind = array.type
        if is_number(kind) or pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
            return self._fixed_width(array, column)
        if pa.types.is_date(kind):
            return joined(array.to_numpy(False, self.writable), np.False_, column, kind)
        if pa.types.is_boolean(kind) and not array.null_count:
            return array.to_numpy(False, True)
        if is_tensor(kind) and _has_nulls(array.storage):
            return Viewer(False).numpy(conform(array, wire_type(kind)), column)
        if isinstance(kind, pa.BaseExtensionType) or pa.types.is_dictionary(kind):
            values = _rays_accessor(array).to_numpy("it")
            return values.copy() if self.writable else values
        if is_list(kind) and (vectors := self._stacked(array, column)) is not None:
            return vectors
        if pa.types.is_null(kind) and self.like_ray:
            return joined(np.zeros(len(array), np.float32), _nulls(array), column, kind)
        is_text = kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
        cells = array.to_numpy(False, True) if is_text else _objects(self.cells(array, column))
        shown = joined(cells, np.False_, column, kind)
        shown.true_dtype = np.dtype(bool if pa.types.is_boolean(kind) else object)
        return shown

    def pandas(self, array: Any, column: str, arrow_backed: bool) -> Any:
        import pandas as pd

        kind = array.type
        if pa.types.is_floating(kind):
            floats = self._fixed_width(array, column)
            has_nan = isinstance(floats, TypedArray) and np.isnan(floats).sum() > array.null_count
            if not arrow_backed:
                return floats.view(FloatsWithNan if has_nan else np.ndarray)
            array = pa.array(np.asarray(floats), mask=_nulls(array)) if has_nan else array
        if is_tensor(kind) and _has_nulls(array.storage):
            return _objects(list(self.numpy(array, column)))
        if arrow_backed and (is_number(kind) or kind == pa.string()):
            return pd.arrays.ArrowExtensionArray(array)
        if arrow_backed or isinstance(kind, pa.BaseExtensionType):
            return _rays_accessor(array).to_pandas()["it"].array
        if array.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            values = array.fill_null(pa.scalar(0).cast(kind)).to_numpy(False, True)
            if values.dtype == bool:
                return pd.arrays.BooleanArray(values, _nulls(array))
            nullable = _large_integers(pd) if is_large(values) else pd.arrays.IntegerArray
            return nullable(values, _nulls(array))
        if not (pa.types.is_nested(kind) or pa.types.is_decimal(kind) or pa.types.is_time(kind)):
            try:
                if pa.types.is_duration(kind) and pd.__version__ < "2":
                    array.cast(pa.duration("ns"))  # raises where `to_pandas` would wrap around
                series = array.to_pandas()
                return (series.copy() if self.writable else series).array
            except (ValueError, OverflowError):  # a date beyond Python's, or a time beyond pandas'
                pass
        return _objects(self.cells(array, column))

    def cells(self, array: Any, column: str, in_rows: bool = False) -> list[Any]:
        """A Python value for each row. A list becomes a NumPy array, unless it is `in_rows`."""
        kind = array.type
        if is_tensor(kind):
            return list(self.numpy(array, column))
        if is_list(kind) and (not in_rows or kind.value_field.name == VECTOR_ELEMENT):
            return self._arrays(array, column)
        if is_list(kind):
            return self._as(list, kind, _cut(self.cells(array.flatten(), column, True), array))
        if pa.types.is_map(kind):
            entries = map_as_list(array)
            sides = [self.cells(it, column, in_rows) for it in entries.flatten().flatten()]
            as_pairs = self.like_ray or pa.types.is_nested(kind.key_type)  # such keys have no hash
            pairs = _cut(list(zip(*sides, strict=True)), entries)
            return self._as(list if as_pairs else dict, kind, pairs)
        if pa.types.is_struct(kind):
            names = [field.name for field in kind]
            fields = [self.cells(it, column, in_rows) for it in array.flatten()]
            rows = zip(_nulls(array), *fields, strict=True)
            pairs = [None if null else zip(names, row, strict=True) for null, *row in rows]
            return self._as(dict, kind, pairs)
        cells = self._python_values(array, column)
        if self.types_cells and pa.types.is_decimal(kind):
            return self._as(Decimal, kind, cells)
        if self.types_cells and is_number(kind) and (is_narrow(kind) or self.types_wide_numbers):
            return self._as(int if pa.types.is_integer(kind) else float, kind, cells)
        return cells

    def _as(self, base: type, kind: pa.DataType, cells: list[Any]) -> list[Any]:
        make = _typed_class(base, kind) if self.types_cells else base
        return [None if cell is None else make(cell) for cell in cells]

    def _python_values(self, array: pa.Array, column: str) -> list[Any]:
        if pa.types.is_time64(array.type):
            array = array.cast(pa.time64("us"))  # raises for a finer time than Python's
        try:
            return list(array.to_pylist())
        except (OverflowError, ValueError):  # a year beyond 9999 is shown as NumPy holds it
            if len(array) == 1:
                return [self.numpy(array, column).reshape(())]
            halves = array[: len(array) // 2], array[len(array) // 2 :]
            return [cell for half in halves for cell in self._python_values(half, column)]

    def _fixed_width(self, array: pa.Array, column: str) -> Any:
        """Numbers or times as a NumPy array, with nulls and NaNs marked. Copies only if needed."""
        kind = array.type
        dtype = np.dtype(kind.to_pandas_dtype()) if is_number(kind) else None
        dtype = dtype or np.dtype(f"{'M' if hasattr(kind, 'tz') else 'm'}8[{kind.unit}]")
        data = array.buffers()[1] if len(array) else b""
        values = np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize * bool(data))
        nan = np.isnan(values) if dtype.kind == "f" else np.False_
        if (has_nan := np.count_nonzero(nan)) or self.writable or array.null_count:
            values = values if array.null_count and dtype.kind in "iu" else values.copy()
            if has_nan:
                values[nan] = STORED_NAN
        else:
            values.flags.writeable = False
        return joined(values, _nulls(array), column, kind if dtype.kind in "mM" else None)

    def _stacked(self, lists: pa.Array, column: str) -> Any:
        """Lists of one length as one array of several dimensions. None if they do not stack."""
        if self.like_ray and lists.type.value_field.name != VECTOR_ELEMENT:
            return None
        lengths = row_lengths(lists)
        if pa.types.is_null(lists.type.value_type) or not (
            len(lengths) and lengths.min() == lengths.max() > 0
        ):
            return None
        flat = self.numpy(lists.flatten(), column)
        if getattr(flat, "true_dtype", flat.dtype).kind not in ("iufb" if self.like_ray else "iuf"):
            return None
        stacked = flat.reshape(len(lists), -1, *flat.shape[1:])
        if self.like_ray:  # so that it comes back as a list, as its neighbours of mixed lengths do
            stacked = stacked.view(TypedArray)
            stacked.arrow_type = lists.type
        return stacked

    def _arrays(self, lists: pa.Array, column: str) -> list[Any]:
        """Each list as an array of its own."""
        if pa.types.is_null(lists.type.value_type):
            return _cut(np.full(len(lists.flatten()), None), lists)
        flat = self.numpy(lists.flatten(), column)
        if getattr(flat, "true_dtype", flat.dtype) == flat.dtype:
            return _cut(flat, lists)
        # Indexing gives a cell its true dtype back, unless that cell itself has a null.
        return [it if it is None else it[np.arange(len(it))] for it in _cut(flat, lists)]


def is_narrow(kind: pa.DataType) -> bool:
    """Whether it is a numeric type other than those that Python's `int` and `float` become."""
    return bool(pa.types.is_decimal(kind)) or (is_number(kind) and kind not in _PYTHON_NUMBERS)


def _large_integers(pandas: Any) -> Any:
    """A subclass of pandas' `IntegerArray` that never rounds integers above 2**53.

    pandas 2.2 and 2.3 make floats of integers beside a null, in `to_numpy` and so in `map`.
    """
    plain = pandas.arrays.IntegerArray

    def to_numpy(self: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
        is_open = dtype is None and not args and "na_value" not in options and self.isna().any()
        return plain.to_numpy(self, object if is_open else dtype, *args, **options)

    def reduced(self: Any) -> Any:
        return plain, (self.to_numpy(self.dtype.numpy_dtype, na_value=0), self.isna())

    key = plain, pa.int64()
    if key not in _classes:
        _classes[key] = type(
            plain.__name__, (plain,), {"to_numpy": to_numpy, "__reduce__": reduced}
        )
    return _classes[key]


def _rays_accessor(array: Any) -> Any:
    from ray.data.block import BlockAccessor  # seconds to import, and only a Dataset comes here

    return BlockAccessor.for_block(pa.table({"it": array}))


def _has_nulls(storage: pa.Array) -> bool:
    return bool(storage.null_count or (is_list(storage.type) and storage.flatten().null_count))


def _nulls(array: pa.Array) -> Any:
    if not array.null_count:
        return np.zeros(len(array), bool)
    if pa.types.is_null(array.type):
        return np.ones(len(array), bool)
    first, skipped = divmod(array.offset, 8)  # a quarter of the time that `is_null` takes
    bitmap = np.frombuffer(array.buffers()[0], np.uint8, offset=first)
    return np.unpackbits(bitmap, count=skipped + len(array), bitorder="little")[skipped:] == 0


def _cut(flat: Any, lists: pa.Array) -> list[Any]:
    """Cuts the flattened values of `lists` back into one slice for each row."""
    ends = row_lengths(lists).cumsum().tolist()
    rows = zip([0, *ends], ends, _nulls(lists).tolist(), strict=False)
    return [None if is_null else flat[start:end] for start, end, is_null in rows]


def _objects(cells: list[Any]) -> Any:
    return np.fromiter(cells, object, len(cells))
