"""Calls of a user's function on each row of a block, with the results as Arrow blocks."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.block import BlockAccessor

from ray_on_spark.data.remote.arrow_values import UNCONVERTIBLE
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
from ray_on_spark.data.remote.returned_values import Rebuilder, first_value, untyped_if_blank
from ray_on_spark.data.remote.watching import WatchedDict

Row = Mapping[str, Any]

_BYTES_OF_RESULTS = 32 << 20  # a function may turn a path into an image


def filtered(block: Any, keeps: Callable[[Row], Any]) -> Any:
    kept = np.array([bool(keeps(row)) for row in _rows(block)], bool)
    return block.filter(kept) if isinstance(block, pa.Table) else block[kept]


def mapped(block: Any, results: Callable[[Row], Iterable[Row]], doubt: Doubt) -> Iterator[Any]:
    fields = block.schema if isinstance(block, pa.Table) else ()
    sources = {field.name: whole(block[field.name].slice(0, 0)) for field in fields}
    nested = [name for name, it in sources.items() if pa.types.is_nested(it.type)]
    shown: dict[str, list[Any]] = {name: [] for name in nested}
    asked: set[str] = set()
    may_be_blank = bool(nested) or any(block[name].null_count for name in sources)
    made: list[Row] = []
    size = 0
    for row in _rows(block):
        for name in nested:
            shown[name].append(row[name])
        for result in results(WatchedDict(row, asked) if may_be_blank else row):
            if not isinstance(result, Mapping):
                raise ValueError(f"The function must give a dict for a row, not {type(result)}.")
            made.append(dict(result))  # a function may reuse one dict for all its results
            size += sum(map(_size, result.values()))
            if size > _BYTES_OF_RESULTS:
                yield _block(made, sources, shown, asked, doubt)
                made, size, shown = [], 0, {name: cells[-1:] for name, cells in shown.items()}
    yield _block(made, sources, shown, asked, doubt) if made else pa.table({})


def _rows(block: Any) -> Iterator[Row]:
    return BlockAccessor.for_block(block).iter_rows(public_row_format=True)


def _size(value: Any) -> int:
    return int(value.nbytes) if isinstance(value, np.ndarray) else sys.getsizeof(value)


def _block(
    rows: list[Row],
    sources: Mapping[str, pa.Array],
    shown: Mapping[str, Any],
    asked: set[str],
    doubt: Doubt,
) -> Any:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    built = {}
    for name, values in columns.items():
        source = sources.get(name if name in sources else holder_of(values, shown) or "")
        column = _column(values, source, functools.partial(doubt, name))
        built[name] = untyped_if_blank(column) if name in asked and column is not None else column
    block = completed(built, {name: columns[name] for name in names if built[name] is None})
    if block is None:
        for name in names.keys() & sources.keys():
            if is_fragile(sources[name].type):
                doubt(name, NOT_ARROW)
    return columns if block is None else block


def _column(values: list[Any], source: Any, doubt: Callable[[str], None]) -> pa.Array | None:
    sample = first_value(values)
    try:
        if source is not None and is_rebuildable(source.type):
            if not isinstance(sample, np.ndarray):
                return Rebuilder(doubt).rebuild(values, source, rows=None)
        elif is_datetime(sample):
            return pa.array(values)  # Ray would drop the zone
    except UNCONVERTIBLE:
        pass
    return None
