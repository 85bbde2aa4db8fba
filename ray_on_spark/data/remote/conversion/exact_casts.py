"""Casts between types that are not nested. They raise an error rather than change a value."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_on_spark.data.remote.conversion.arrow_types import wire_type
from ray_on_spark.data.remote.conversion.arrow_values import conform

_WIDEST_INTEGER = pa.decimal128(20, 0)


def cast_exactly(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Raises ValueError if some value would change, and TypeError if no such value can fit."""
    source = array.type
    if source == target:
        return array
    if _is_numeric(source) and _is_numeric(target):
        return _number(array, target)
    if _is_dated(source) and _is_dated(target):
        return _date_or_time(array, target)
    if pa.types.is_nested(source) or wire_type(source) != target:
        raise TypeError(f"it holds {source}")
    return conform(array, target)


def _number(array: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_float16(array.type):
        array = conform(array, pa.float32())
    elif pa.types.is_boolean(array.type):
        array = array.cast(pa.int8())
    if pa.types.is_boolean(target):
        small = _number(array, pa.int8())
        _require(pc.equal(pc.bit_wise_and(small, 1), small))
        return small.cast(target)
    if pa.types.is_floating(target):
        return _to_float(array, target)
    if pa.types.is_floating(array.type):
        if pa.types.is_decimal(target):
            return _float_to_decimal(array, target)
        _require(pc.less(array, 2.0 ** (target.bit_width - 1)))  # some processors saturate
    elif pa.types.is_integer(array.type) and pa.types.is_decimal(target):
        array = array.cast(_WIDEST_INTEGER)
    if pa.types.is_decimal(array.type) and pa.types.is_decimal(target):
        # In 128 bits, adding places can wrap around unnoticed.
        array = array.cast(pa.decimal256(76, target.scale))
    return array.cast(target)


def _to_float(array: pa.Array, target: pa.DataType) -> pa.Array:
    if pa.types.is_decimal(array.type):
        floats = array.cast(pa.string()).cast(target)  # the direct cast can miss the nearest float
        _require(pc.equal(_float_to_decimal(floats, array.type), array))
        return floats
    floats = array.cast(target, safe=False)
    if pa.types.is_integer(array.type):
        _require(pc.less(floats, float(np.iinfo(str(array.type)).max + 1)))
        _require(pc.equal(floats.cast(array.type, safe=False), array))
    elif target.bit_width < array.type.bit_width:
        _require(pc.equal(pc.is_inf(floats), pc.is_inf(array)))
    return floats


def _float_to_decimal(array: pa.Array, target: pa.DataType) -> pa.Array:
    """A float stands for the digits that it prints as, so 0.1 has one place."""
    size = pc.abs(array).cast(pa.float64())
    # Arrow cannot rescale by just any power of ten.
    _require(pc.less(size, 2 * 10.0 ** (target.precision - target.scale)))
    _require(pc.or_(pc.equal(size, 0), pc.greater(size, 10.0**-target.scale / 2)))
    return array.cast(pa.string()).cast(pa.decimal256(76, target.scale)).cast(target)


def _date_or_time(array: pa.Array, target: pa.DataType) -> pa.Array:
    has_zone, needs_zone = (bool(getattr(it, "tz", None)) for it in (array.type, target))
    if has_zone and not needs_zone:
        raise TypeError("it has a time zone. Declare it timestamp, or take the zone off")
    if needs_zone and not has_zone:
        raise TypeError("it has no time zone. Give it one, or declare it timestamp_ntz")
    if pa.types.is_date64(array.type):
        array = array.view(pa.timestamp("ms"))
    if pa.types.is_date32(array.type):
        array = array.cast(pa.timestamp("s"))  # which, unlike a finer unit, cannot overflow
    if pa.types.is_timestamp(target):
        return conform(array, target)
    days = array.cast(target, safe=False)
    _require(pc.equal(days.cast(array.type), array))
    return days


def _require(holds: pa.Array) -> None:
    if holds.false_count:
        raise ValueError("a value would change")


def _is_numeric(kind: pa.DataType) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(check(kind) for check in checks)


def _is_dated(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))
