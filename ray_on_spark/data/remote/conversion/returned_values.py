"""Converts a column of Python, NumPy or pandas values to Arrow, with no value changed.

`pa.array` cannot be trusted with this. Given a type, it truncates values that do not fit. Left to
guess, it converts mixed values to the type of the first. So each class of value is converted
separately here. The nesting comes from the declared field if there is one, and else from the
values.
"""

import contextlib
import datetime
import itertools
import reprlib
import sys
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from ray_on_spark.data.remote.conversion.arrow_types import (
    VARIANT_MARK,
    is_variant,
    repeated,
    wire_type,
)
from ray_on_spark.data.remote.conversion.arrow_values import UNCONVERTIBLE, group, map_entries
from ray_on_spark.data.remote.conversion.column_facts import is_list, is_number
from ray_on_spark.data.remote.conversion.exact_casts import cast_exactly
from ray_on_spark.data.remote.conversion.fitting import Place, check_names, fit_column, misfit
from ray_on_spark.data.remote.conversion.open_types import WHOLE, WIDTH, ZONE, narrowest, widest
from ray_on_spark.data.remote.conversion.shown_values import VECTOR_ELEMENT, Typed
from ray_on_spark.data.remote.conversion.typed_array import (
    INTEGER_NULL,
    NULL,
    ROUNDED,
    STORED_NAN,
    FloatsWithNan,
    TypedArray,
    has_mark,
    hidden_nulls,
    is_large,
    joined,
    split,
)

Field = Any  # an Arrow field, or None where no schema is declared

# By name, so that pandas need not be imported.
_NULLS = frozenset({"NAType", "NaTType", "MaskedConstant"})
_NUMPY_DTYPES = ("NumpyEADtype", "PandasDtype")  # the second before pandas 2.1


class NoArrowType(Exception):
    """Arrow has no type for these undeclared values, such as images. Ray then converts them."""


def with_missing_as_null(values: Any) -> Any:
    """Turns the NaNs that pandas uses for "missing" into nulls. A NaN from the table stays."""
    if hasattr(values, "isna") and values.ndim == 1 and values.dtype.kind in "fO":
        if _is_on_numpy(values):
            values = np.asarray(values)
        elif values.dtype.kind == "f":
            values = values.to_numpy(values.dtype.numpy_dtype, na_value=np.nan)
    if type(values) in (np.ndarray, FloatsWithNan) and values.dtype.kind == "f":
        values = np.asarray(values)
        missing = np.isnan(values) & ~has_mark(values, STORED_NAN) & ~has_mark(values, NULL)
        return np.where(missing, values.dtype.type(NULL), values) if missing.any() else values
    is_objects = type(values) is np.ndarray and values.dtype == object and values.ndim == 1
    if is_objects or isinstance(values, list):
        return [None if _is_missing(cell) else cell for cell in values]
    return values


def _is_on_numpy(column: Any) -> bool:
    """Whether a pandas Series, Index or array is backed by a NumPy array."""
    return isinstance(column.dtype, np.dtype) or type(column.dtype).__name__ in _NUMPY_DTYPES


def _is_missing(cell: Any) -> bool:
    is_nan = isinstance(cell, float | np.floating) and cell != cell
    return is_nan and not has_mark(np.asarray(cell), STORED_NAN)


class Converter:
    """Converts one column. Afterwards, `note` says what its values left open about its type.

    In the methods, `field` is the declared field or None, and `place` locates the values for error
    messages. `old` is the Arrow type that the values had when they were shown to the function.
    """

    def __init__(self, pairs_are_maps: bool = False) -> None:
        self.note: bytes | None = None
        self._pairs_are_maps = pairs_are_maps

    def arrow(self, values: Any, field: Field, place: Place) -> Any:
        """An Arrow array that is nested as `field` is. The caller must still fit it to `field`."""
        if isinstance(values, pa.Array | pa.ChunkedArray):
            has_marks = pa.types.is_floating(values.type) and not values.null_count
            return self._numpy(np.asarray(values), field, place) if has_marks else values
        if hasattr(values, "isna") and values.ndim == 1:
            return self._series(values, field, place)
        old = getattr(values, "arrow_type", None)
        if hasattr(values, "__array__"):
            values = np.asanyarray(values)
            true_dtype = getattr(values, "true_dtype", values.dtype)
            if values.ndim > 1 or true_dtype.kind not in "OUST":
                return self._numpy(values, field, place)
            cells = np.asarray(values).tolist()
            if values.dtype != object or np.ma.isMaskedArray(values) or hidden_nulls(values).any():
                nulls = split(values)[1] | hidden_nulls(values)
                cells = [None if null else it for it, null in zip(cells, nulls, strict=True)]
                old = {"U": pa.string(), "S": pa.binary()}.get(values.dtype.kind, old)
            values = cells
        return self._cells(values, field, place, old)

    def _series(self, values: Any, field: Field, place: Place) -> Any:
        if _is_on_numpy(values) and not (field and values.dtype.kind == "M"):
            array = self.arrow(np.asarray(values), field, place)
        else:
            array = _guessed(values, field, place, from_pandas=True)
        if array.type == pa.large_string() and array.nbytes < 2**31:
            return array.cast(pa.string())  # as Spark's own is
        if getattr(array.type, "unit", "") == "ns" and sys.modules["pandas"].__version__ < "2":
            with contextlib.suppress(pa.ArrowInvalid):  # pandas 1 has only nanoseconds
                return array.cast(wire_type(array.type))
        return array

    def _numpy(self, array: Any, field: Field, place: Place) -> pa.Array:
        if array.ndim > 1:
            if field and not pa.types.is_list(field.type):
                raise misfit(field, place, f"it holds arrays of shape {array.shape[1:]}")
            rows, width, *rest = array.shape
            inner = np.asarray(array) if isinstance(array, np.matrix) else array
            inner = inner.reshape(rows * width, *rest)
            flat = self.arrow(inner, field and field.type.value_field, (*place, "element"))
            return group(flat, np.full(rows, width), _list_of(flat.type, is_vector=True), None)
        old = getattr(array, "arrow_type", None)
        values, nulls = split(array)
        nulls = nulls | hidden_nulls(array)
        if values.dtype.kind in "mM":
            return self._times(values, nulls, old, field, place)
        if values.dtype.kind == "f":
            if old is not None and pa.types.is_null(old) and nulls.all():
                return pa.nulls(len(values))
            if self.were_integers(array, place[0]) and nulls.all():
                return pa.nulls(len(values))
            # Marks are removed from real NaNs, since Arrow groups NaNs by their bits.
            if np.count_nonzero(nan := np.isnan(values) & ~nulls):
                values = np.where(nan, values.dtype.type("nan"), values)
        return _guessed(values, field, place, mask=nulls if np.count_nonzero(nulls) else None)

    def were_integers(self, floats: Any, column: str) -> bool:
        """Whether these floats may be integers, which a plain array held as floats beside a null.

        If so, it sets `note`, or raises if they are large enough to have been rounded.
        """
        if isinstance(floats, TypedArray) or floats.dtype.kind != "f":
            return False
        values, nulls = split(floats)
        if not has_mark(values, INTEGER_NULL, 20).any() or (values[~nulls] % 1 != 0).any():
            return False
        if is_large(values[~nulls]):
            raise ValueError(f"column {column!r} is no longer exact: {ROUNDED}")
        self.note = self.note if nulls.all() else WHOLE
        return True

    def _times(self, values: Any, nulls: Any, old: Any, field: Field, place: Place) -> pa.Array:
        kind, unit = values.dtype.kind, np.datetime_data(values.dtype)[0]
        if kind == "M" and unit in ("Y", "M", "W", "D"):
            return _guessed(values.astype("M8[D]"), field, place, mask=nulls)
        if unit not in ("us", "ns"):
            values = values.astype(f"{kind}8[us]")
        array = _guessed(values, field, place, mask=nulls)
        if kind == "m":
            return array
        if field is None and old is None:
            self.note = ZONE
        zone = getattr(field.type if field else old, "tz", None)  # NumPy has an instant in UTC
        return array.view(pa.timestamp(array.type.unit, zone))

    def _cells(self, values: Any, field: Field, place: Place, old: Any = None) -> pa.Array:
        """Converts Python values. `old` gives the type of the places that hold only nulls."""
        cells = list(values)
        if nulls := {it for it in set(map(type, cells)) if it.__name__ in _NULLS}:
            cells = [None if type(cell) in nulls else cell for cell in cells]
        first = next((cell for cell in cells if cell is not None), None)
        if field is None and first is None:
            return pa.nulls(len(cells), old)
        if field is None and (isinstance(first, Mapping) or _is_sequence(first)):
            old = next((it.arrow_type for it in cells if isinstance(it, Typed)), old)
        kind = (
            field.type if field else self._nesting(cells, first, pa.null() if old is None else old)
        )
        if pa.types.is_struct(kind):
            return self._structs(cells, kind, field, place)
        if pa.types.is_nested(kind):
            return self._lists_or_maps(cells, kind, field, place)
        return self._leaves(cells, field, place)

    def _nesting(self, cells: list[Any], first: Any, old: pa.DataType) -> pa.DataType:
        """Whether the cells are structs, maps or lists, with the old inner types that are known.

        The null type stands for cells that are not nested.
        """
        if isinstance(first, Mapping):
            return old if pa.types.is_struct(old) else pa.struct([])
        if not _is_sequence(first):
            return pa.null()
        if is_list(old) or pa.types.is_map(old):
            return old
        entry = next((it[0] for it in cells if isinstance(it, list) and it), None)
        if self._pairs_are_maps and isinstance(entry, tuple) and len(entry) == 2:
            return pa.map_(pa.string(), pa.null())
        shapes = {getattr(cell, "shape", None) for cell in cells if cell is not None}
        return _list_of(pa.null(), is_vector=len(shapes) == 1 and None not in shapes)

    def _structs(self, cells: list[Any], kind: Any, field: Field, place: Place) -> pa.Array:
        variant, olds = is_variant(kind), {it.name: it.type for it in kind}
        names, rows = list(olds), []
        for cell in cells:
            if variant and type(cell).__name__ == "VariantVal":
                cell = {"value": cell.value, "metadata": cell.metadata}
            elif hasattr(cell, "asDict"):  # Spark's Row
                cell = cell.asDict()
            elif isinstance(cell, tuple) and len(cell) == len(names):
                cell = dict(zip(getattr(cell, "_fields", names), cell, strict=True))
            if cell is not None and not isinstance(cell, Mapping):
                raise _refusal(field, place, f"it holds {reprlib.repr(cell)}")
            if field and cell is not None and cell.keys() != olds.keys():
                check_names(
                    [it for it in cell if not (variant and it == VARIANT_MARK)], names, place
                )
            rows.append(cell)
        if field is None:
            names = list(dict.fromkeys(name for row in rows for name in row or ()))
            if not all(isinstance(name, str) for name in names):
                raise NoArrowType
        if not names:
            return pa.array(rows, pa.struct([]))
        children = []
        for name in names:
            values = [row.get(name) if row else None for row in rows]
            children.append(
                self._cells(values, field and kind[name], (*place, name), olds.get(name))
            )
        return pa.StructArray.from_arrays(children, names, mask=_nulls_like(rows).is_null())

    def _lists_or_maps(self, cells: list[Any], kind: Any, field: Field, place: Place) -> pa.Array:
        is_map = pa.types.is_map(kind)
        for cell in cells:
            if not (cell is None or _is_sequence(cell) or (is_map and isinstance(cell, Mapping))):
                raise _refusal(field, place, f"it holds {reprlib.repr(cell)}")
        lengths = [0 if cell is None else len(cell) for cell in cells]
        present = [cell for cell in cells if cell is not None]
        if is_map:
            flat = self._entries(present, kind, field, place)
            kind = pa.map_(*(it.type for it in flat.type))
        else:
            flat = self._elements(present, kind, field, place)
            kind = _list_of(flat.type, kind.value_field.name == VECTOR_ELEMENT)
        return group(flat, lengths, kind, nulls_of=_nulls_like(cells))

    def _entries(self, maps: list[Any], kind: Any, field: Field, place: Place) -> pa.Array:
        pairs = [pair for it in maps for pair in (it.items() if isinstance(it, Mapping) else it)]
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise _refusal(field, place, "it holds a list of something other than pairs")
        keys, items = [key for key, _ in pairs], [item for _, item in pairs]
        keys = self._cells(keys, field and kind.key_field, (*place, "key"), kind.key_type)
        if field:  # now, since no map can hold a null key
            keys = fit_column(keys, kind.key_field, (*place, "key"))
        if field and not pa.types.is_nested(keys.type):
            rows = np.repeat(np.arange(len(maps)), [len(it) for it in maps]).tolist()
            if twice := repeated(zip(rows, keys.to_pylist(), strict=True)):
                raise misfit(field, place, f"a map has the key {twice[0][1]!r} twice")
        items = self._cells(items, field and kind.item_field, (*place, "value"), kind.item_type)
        return map_entries(keys, items)

    def _elements(self, lists: list[Any], kind: Any, field: Field, place: Place) -> pa.Array:
        if field is None and len(place) == 1 and any(getattr(it, "ndim", 0) > 1 for it in lists):
            raise NoArrowType  # tensors, which Ray has a type for
        field, place = field and kind.value_field, (*place, "element")
        # Not a pandas Series, which would lose its nulls and its time zone.
        lists = [
            np.asanyarray(it) if hasattr(it, "__array__") and not hasattr(it, "isna") else it
            for it in lists
        ]
        arrays = [it for it in lists if isinstance(it, np.ndarray)]
        forms = {(getattr(it, "true_dtype", it.dtype), it.shape[1:]) for it in arrays}
        if len(forms) == 1 and len(arrays) == len(lists):
            join = np.ma.concatenate if any(map(np.ma.isMaskedArray, lists)) else np.concatenate
            return self.arrow(join(lists), field, place)
        elements = list(itertools.chain.from_iterable(lists))
        return self._cells(elements, field, place, kind.value_type)

    def _leaves(self, cells: list[Any], field: Field, place: Place) -> pa.Array:
        """Converts cells that are not nested: each class separately, and then all to one type."""
        classes = set(map(type, cells)) - {type(None)}
        if len(classes) < 2 and classes <= {bool, str, bytes, datetime.date}:
            return _guessed(cells, field, place)
        rows_by_class: dict[Any, Any] = defaultdict(list)
        are_plain = all(issubclass(it, int | float | Decimal) for it in classes)
        if are_plain and len(set(map(type, cells))) == 1:  # as in a long vector
            rows_by_class[type(cells[0]), None] = None
        for row, cell in enumerate(() if rows_by_class else cells):
            form = are_plain or (getattr(cell, "tzinfo", None) is None, getattr(cell, "dtype", 0))
            rows_by_class[type(cell), form].append(row)
        groups = rows_by_class.values()
        parts = [
            self._alike([cells[row] for row in rows] if rows else cells, field, place)
            for rows in groups
        ]
        if field:
            parts = [fit_column(it, field.with_nullable(True), place) for it in parts]
        else:
            are_made = [kind in (int, float) for kind, _ in rows_by_class]
            parts = self._of_one_type(parts, are_made, place)
        if len(parts) == 1:
            return parts[0]
        return pa.concat_arrays(parts).take(np.argsort(np.concatenate(list(groups))))

    def _alike(self, cells: list[Any], field: Field, place: Place) -> pa.Array:
        """Converts cells that are all of one class."""
        first, old = cells[0], getattr(cells[0], "arrow_type", None)
        if isinstance(first, datetime.time) and first.tzinfo:
            raise _refusal(field, place, "it has a time zone")
        if isinstance(first, np.ndarray) and not first.ndim:
            array = self._numpy(np.concatenate([it.reshape(1) for it in cells]), field, place)
        elif isinstance(first, np.datetime64):
            array = self._numpy(np.array(cells), field, place)
        elif isinstance(first, np.number | float):
            array = self._numpy(
                joined(*split(np.fromiter(cells, getattr(first, "dtype", float)))), field, place
            )
        else:
            array = _guessed(cells, field, place)
        if isinstance(first, float | np.floating) and array.null_count == len(array):
            return pa.nulls(len(array))  # the nulls of any type of number
        if type(first) is datetime.datetime and not first.tzinfo and len(place) == 1:
            self.note = ZONE
        if isinstance(first, datetime.time):
            return array.cast(pa.time64("ns"))  # as Spark's own is
        if isinstance(first, Decimal) and old is not None:
            wider = widest([old, array.type])
            return array.cast(wider) if wider.precision <= max(old.precision, 38) else array
        return array.cast(old) if isinstance(first, Typed) else array

    def _of_one_type(self, parts: list[Any], are_made: list[bool], place: Place) -> list[Any]:
        """Casts the parts of a column to one type, which holds each value exactly.

        `are_made` says which parts are plain Python numbers, which the function must have computed.
        Those, as in `n or 0`, take the width of the numbers that it only passed on.
        """
        are_made = [made and is_number(it.type) for it, made in zip(parts, are_made, strict=True)]
        others = [it.type for it, made in zip(parts, are_made, strict=True) if not made]
        made = list(itertools.compress(parts, are_made))
        try:
            if all(map(pa.types.is_null, others)):
                kind = widest(it.type for it in made)
                self.note = self.note or (WIDTH if made and len(place) == 1 else None)
            else:
                kind = widest([*others, *map(narrowest, made)])
        except UNCONVERTIBLE:
            raise NoArrowType from None
        try:
            return [
                it.cast(kind) if pa.types.is_null(it.type) else cast_exactly(it, kind)
                for it in parts
            ]
        except (ValueError, TypeError):
            kinds = " and ".join(sorted({str(it.type) for it in parts} - {"null"}))
            raise ValueError(
                f"column {place[0]!r} mixes {kinds}, and no type holds both exactly. Return one."
            ) from None


def _is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0


def _list_of(element: pa.DataType, is_vector: bool) -> pa.DataType:
    return pa.list_(pa.field(VECTOR_ELEMENT if is_vector else "item", element))


def _refusal(field: Field, place: Place, reason: str) -> Exception:
    """The error for values that we cannot convert. Without a declared field, Ray may still try."""
    return misfit(field, place, reason) if field else NoArrowType(reason)


def _guessed(values: Any, field: Field, place: Place, **options: Any) -> Any:
    """`pa.array` with no type given, for values that are alike enough for it to guess right."""
    try:
        try:
            return pa.array(values, **options)
        except OverflowError:  # integers beyond 64 bits
            return pa.array([None if it is None else Decimal(it) for it in values])
    except UNCONVERTIBLE as error:
        raise _refusal(field, place, f"Arrow cannot hold its values ({error})") from None


def _nulls_like(cells: list[Any]) -> pa.Array:
    return pa.array([None if cell is None else True for cell in cells], pa.bool_())
