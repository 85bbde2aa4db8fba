"""Finds the columns of a Dataset that has no rows. Ray calls no function then, so cannot tell."""

import functools
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from ray_on_spark.data.remote.exact_dataset import columns_after, columns_from
from ray_on_spark.data.remote_calls import in_cluster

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
    """None after a step that needs a row to show its columns, such as `map`."""
    if before is None or method in _KEEPING_COLUMNS:
        return before
    if method in ("map_batches", "map_groups"):
        return functools.partial(_run, before, columns_from, *args, **kwargs)
    if method in _CHOOSING_COLUMNS:
        return functools.partial(_run, before, columns_after, method, *args, **kwargs)
    return None


def _run(before: EmptyRun, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> pa.Table:
    return in_cluster(step, before(), *args, **kwargs)
