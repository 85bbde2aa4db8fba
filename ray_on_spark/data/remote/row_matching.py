"""Finds the row that each returned row came from, after a function dropped or moved some."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_on_spark.data.remote.arrow_values import UNCONVERTIBLE


def match_rows(columns: Iterable[tuple[pa.Array, Any]], rows_in: int, rows_out: int) -> Any:
    """For each returned row, the number of its source row; None if they cannot be told.

    `columns` pairs a source column with what was returned under its name. Those that hold only
    values of their source serve as the key.
    """
    key_in, key_out = np.zeros(rows_in, np.int64), np.zeros(rows_out, np.int64)
    for source, values in columns:
        if (codes := _codes(source, values)) is None:
            continue
        longer_in, longer_out = key_in * rows_in + codes[0], key_out * rows_in + codes[1]
        if (keys := _places(pa.array(longer_in), pa.array(longer_out))) is None:
            continue
        key_in, key_out = keys
        if (np.bincount(key_in)[key_out] == 1).all():
            return key_out
    return np.arange(rows_in) if np.array_equal(key_in, key_out) else None


def _codes(source: pa.Array, values: Any) -> tuple[Any, Any] | None:
    if pa.types.is_nested(source.type) or isinstance(source.type, pa.BaseExtensionType):
        return None
    try:
        if getattr(values, "dtype", None) != np.dtype(object) and isinstance(values, np.ndarray):
            source = pa.array(source.to_numpy(zero_copy_only=False))  # as the function saw it
        return _places(source, pa.array(values).cast(source.type))
    except UNCONVERTIBLE:
        return None


def _places(known: pa.Array, returned: pa.Array) -> tuple[Any, Any] | None:
    """Where each value of either is first found in `known`; None if one is not there."""
    found = pc.index_in(returned, known)
    if found.null_count:
        return None
    return tuple(it.to_numpy().astype(np.int64) for it in (pc.index_in(known, known), found))
