"""Turns a column of Python, NumPy or pandas values into Arrow, for a declared field.

Told a type, Arrow truncates what does not fit it. Left to guess, it bends mixed values to the
first one's type. So the field gives only the nesting, and each class of value is converted apart.
"""

import datetime
import itertools
import reprlib
from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from ray_on_spark.data.remote.arrow_types import VARIANT_MARK, is_variant, repeated
from ray_on_spark.data.remote.arrow_values import UNCONVERTIBLE, group, map_entries
from ray_on_spark.data.remote.fitting import Place, check_names, fit_column, misfit

# By name, so that pandas need not be imported.
_NULLS = frozenset({"NoneType", "NAType", "NaTType", "MaskedConstant"})


def as_arrow(values: Any, field: pa.Field, place: Place) -> Any:
    """Nested as `field` is, with the values unchanged, and still to be fitted."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "isna") and values.ndim == 1:  # in pandas, NaN stands for null
        if values.dtype != object:
            return _guessed(values, field, place, from_pandas=True)
        values = np.where(values.isna(), None, values.to_numpy())
    if hasattr(values, "__array__"):
        values = np.asanyarray(values)
        if values.ndim > 1 or values.dtype.kind not in "OUST":
            return _from_numpy(values, field, place)
        values = values.tolist()
    cells = [None if type(cell).__name__ in _NULLS else cell for cell in values]
    if pa.types.is_struct(field.type):
        return _structs(cells, field, place)
    if pa.types.is_nested(field.type):
        return _lists_or_maps(cells, field, place)
    return _leaves(cells, field, place)


def _from_numpy(values: Any, field: pa.Field, place: Place) -> pa.Array:
    if values.ndim > 1:
        if not pa.types.is_list(field.type):
            raise misfit(field, place, f"it holds arrays of shape {values.shape[1:]}")
        rows, width, *rest = values.shape
        inner = values if np.ma.isMaskedArray(values) else np.asarray(values)  # not a matrix
        inner = inner.reshape(rows * width, *rest)
        flat = as_arrow(inner, field.type.value_field, (*place, "element"))
        return group(flat, np.full(rows, width), pa.list_(flat.type), None)
    if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] in ("h", "m"):
        values = values.astype(f"{values.dtype.kind}8[s]")
    elif values.dtype == np.dtype("m8[D]"):
        values = values.astype("m8[s]")
    mask = np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else None
    if mask is not None and values.dtype.kind in "mM":
        mask = mask | np.isnat(values.data)
    array = _guessed(np.asarray(values), field, place, mask=mask)
    if pa.types.is_timestamp(array.type) and getattr(field.type, "tz", None):
        return array.view(pa.timestamp(array.type.unit, "UTC"))  # NumPy's only form of an instant
    return array


def _structs(cells: list[Any], field: pa.Field, place: Place) -> pa.Array:
    names = [it.name for it in field.type]
    wanted, variant = set(names), is_variant(field.type)
    rows = []
    for cell in cells:
        if variant and type(cell).__name__ == "VariantVal":
            cell = {"value": cell.value, "metadata": cell.metadata}
        elif hasattr(cell, "asDict"):  # Spark's Row
            cell = cell.asDict()
        elif isinstance(cell, tuple) and len(cell) == len(names):
            cell = dict(zip(getattr(cell, "_fields", names), cell, strict=True))
        if cell is not None and not isinstance(cell, Mapping):
            raise misfit(field, place, f"it holds {reprlib.repr(cell)}")
        if cell is not None and cell.keys() != wanted:
            check_names([it for it in cell if not (variant and it == VARIANT_MARK)], names, place)
        rows.append(cell)
    if not names:
        return pa.array(rows, field.type)
    children = [
        as_arrow([row[it.name] if row else None for row in rows], it, (*place, it.name))
        for it in field.type
    ]
    return pa.StructArray.from_arrays(children, names, mask=_nulls_like(rows).is_null())


def _lists_or_maps(cells: list[Any], field: pa.Field, place: Place) -> pa.Array:
    is_map = pa.types.is_map(field.type)
    for cell in cells:
        is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0
        if not (cell is None or is_list or (is_map and isinstance(cell, Mapping))):
            raise misfit(field, place, f"it holds {reprlib.repr(cell)}")
    lengths = [0 if cell is None else len(cell) for cell in cells]
    filled = list(itertools.compress(cells, lengths))
    if is_map:
        flat = _entries(filled, field, place)
        kind = pa.map_(*(it.type for it in flat.type))
    else:
        flat = as_arrow(_joined(filled), field.type.value_field, (*place, "element"))
        kind = pa.list_(flat.type)
    return group(flat, lengths, kind, nulls_of=_nulls_like(cells))


def _entries(maps: list[Any], field: pa.Field, place: Place) -> pa.Array:
    pairs = [pair for it in maps for pair in (it.items() if isinstance(it, Mapping) else it)]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise misfit(field, place, "it holds a list of something other than pairs")
    key_field, key_place = field.type.key_field, (*place, "key")
    keys = as_arrow([key for key, _ in pairs], key_field, key_place)
    keys = fit_column(keys, key_field, key_place)  # now, since no map can hold a null key
    if not pa.types.is_nested(keys.type):
        rows = np.repeat(np.arange(len(maps)), [len(it) for it in maps]).tolist()
        if twice := repeated(zip(rows, keys.to_pylist(), strict=True)):
            raise misfit(field, place, f"a map has the key {twice[0][1]!r} twice")
    items = as_arrow([item for _, item in pairs], field.type.item_field, (*place, "value"))
    return map_entries(keys, items)


def _joined(cells: list[Any]) -> Any:
    # Not a pandas Series, which would lose its nulls and its time zone.
    cells = [
        np.asanyarray(it) if hasattr(it, "__array__") and not hasattr(it, "isna") else it
        for it in cells
    ]
    forms = {(it.dtype, it.shape[1:]) if isinstance(it, np.ndarray) else None for it in cells}
    if len(forms) != 1 or None in forms:
        return list(itertools.chain.from_iterable(cells))
    return (np.ma if any(map(np.ma.isMaskedArray, cells)) else np).concatenate(cells)


def _leaves(cells: list[Any], field: pa.Field, place: Place) -> pa.Array:
    classes = set(map(type, cells)) - {type(None)}
    if len(classes) < 2 and classes <= {int, float, bool, str, bytes, Decimal, datetime.date}:
        return _guessed(cells, field, place)
    rows_by_class = defaultdict(list)
    for row, cell in enumerate(cells):
        is_zoned = getattr(cell, "tzinfo", None) is not None
        rows_by_class[type(cell), is_zoned, str(getattr(cell, "dtype", ""))].append(row)
    parts = []
    for (kind, is_zoned, _), rows in rows_by_class.items():
        alike = [cells[row] for row in rows]
        if is_zoned and issubclass(kind, datetime.time):
            raise misfit(field, place, "it has a time zone")
        if issubclass(kind, np.number | np.datetime64):
            part = _from_numpy(np.array(alike), field, place)
        else:
            part = _guessed(alike, field, place)
        parts.append(fit_column(part, field.with_nullable(True), place))
    order = np.argsort(np.concatenate(list(rows_by_class.values())))
    return pa.concat_arrays(parts).take(order)


def _guessed(values: Any, field: pa.Field, place: Place, **options: Any) -> Any:
    try:
        try:
            return pa.array(values, **options)
        except OverflowError:  # integers beyond 64 bits
            return pa.array([None if it is None else Decimal(it) for it in values])
    except UNCONVERTIBLE as error:
        raise misfit(field, place, f"Arrow cannot hold its values ({error})") from None


def _nulls_like(cells: list[Any]) -> pa.Array:
    return pa.array([None if cell is None else True for cell in cells], pa.bool_())
