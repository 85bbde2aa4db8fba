"""Finds the columns of a Dataset without rows, for which Ray calls no function and has no schema.

An "empty run" is a function that applies a Dataset's steps to a table without rows, and returns the
resulting table. Each step extends the empty run of the Dataset before it.
"""

import functools
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from ray.data import from_arrow

from ray_on_spark.data.remote.conversion.batch_formats import View
from ray_on_spark.data.remote.conversion.open_types import ready_to_write
from ray_on_spark.data.remote.exact_dataset import Origin, exact, on_batches, on_blocks
from ray_on_spark.data.remote.user_functions import OnBatches, wrap

EmptyRun = Callable[[], pa.Table]  # runs a Dataset's steps on no rows

_KEEPING_COLUMNS = (
    *("filter", "limit", "sort", "materialize", "repartition", "union", "groupby"),
    *("random_sample", "random_shuffle", "randomize_block_order", "train_test_split"),
    *("split", "split_at_indices", "split_proportionately"),
)
_CHOOSING_COLUMNS = (
    *("select_columns", "drop_columns", "rename_columns", "with_column", "with_columns"),
)


def next_empty_run(
    before: EmptyRun | None, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> EmptyRun | None:
    """Extends `before` by a step. None if the step needs a row to show its columns, like `map`."""
    if before is None or method in _KEEPING_COLUMNS:
        return before
    if method in ("map_batches", "map_groups"):
        return functools.partial(_columns_from, before, *args, **kwargs)
    if method in _CHOOSING_COLUMNS:
        return functools.partial(_columns_after, before, method, *args, **kwargs)
    return None


def _columns_from(before: EmptyRun, /, fn: Any, **options: Any) -> pa.Table:
    """Calls a batch function on no rows, in a Ray task that has the step's options.

    A Dataset of one dummy row makes Ray run that task.
    """
    empty = before()
    apply = on_batches(None, options, True) or OnBatches(View("pyarrow", True))

    def describe(function: Any, _: Any) -> pa.Table:
        schema = (apply.blocks(function, empty) or [pa.table({})])[0].schema
        return pa.table({"schema": [schema.serialize().to_pybytes()]})

    options |= {"batch_format": None, "zero_copy_batch": True}
    (row,) = on_blocks(from_arrow(pa.table({"row": [0]})), wrap(fn, describe), **options).take_all()
    return pa.ipc.read_schema(pa.py_buffer(row["schema"])).empty_table()


def _columns_after(before: EmptyRun, method: str, /, *args: Any, **kwargs: Any) -> pa.Table:
    """Finds the columns that one of Ray's own steps gives, by running it on a row of nulls."""
    empty = before()
    nulls = from_arrow(pa.table([pa.nulls(1, it.type) for it in empty.schema], schema=empty.schema))
    made = getattr(exact(nulls, Origin()), method)(*args, **kwargs)
    row = made.take_batch(1, batch_format="pyarrow")
    return ready_to_write(row, {it.name: it.type for it in empty.schema}).slice(0, 0)
