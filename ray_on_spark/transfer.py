"""Hand data between Spark and Ray, without passing it through the driver."""

from __future__ import annotations

import functools
import importlib.util
import logging
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from ray_on_spark.errors import ConfigError, TransferError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from pyspark.sql.types import StructType
    from ray.data import Dataset

_A_COUNT = "a whole number above 0"


def to_ray(df: DataFrame, *, blocks: int | None = None) -> Dataset:
    """Evaluate a DataFrame now, into the object stores of the active cluster's workers.

    Every row arrives once, in partition order. Memory is freed when the Dataset is dropped, and
    a block that is lost with its worker is computed again. `blocks` is how many the Dataset has,
    and so how many Ray tasks can work on it at once; by default, one for each partition or 32 MiB.
    """
    if blocks is not None and not _is_count(blocks):
        raise ConfigError(f"to_ray: blocks must be {_A_COUNT}, not {blocks!r}.")
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.to_ray import dataset_from

    return dataset_from(df, blocks and int(blocks))


def to_spark(
    ds: Dataset, *, schema: str | StructType | None = None, detach: bool = False
) -> DataFrame:
    """Execute a Dataset now, and return a DataFrame that reads its blocks from Ray's nodes.

    The DataFrame can be evaluated any number of times while the cluster runs. Memory is freed
    when it, and every DataFrame and view made from it, is dropped.

    `schema`, as DDL text or a StructType, sets the columns' types, and a value that does not fit
    is refused. `detach` copies the rows into Spark now, so that they outlive the cluster.
    """
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.to_spark import dataframe_from

    return dataframe_from(ds, schema, detach)


def map_in_ray(
    df: DataFrame,
    function_or_class: Callable[..., Any],
    schema: str | StructType,
    *,
    batch_size: int | None = None,
    concurrency: int | tuple[int, int] | None = None,
    batch_format: Literal["pyarrow", "pandas", "numpy"] = "pyarrow",
    num_cpus: float = 0,
    num_gpus: float = 0,
    fn_args: Iterable[Any] | None = None,
    fn_kwargs: Mapping[str, Any] | None = None,
    fn_constructor_args: Iterable[Any] | None = None,
    fn_constructor_kwargs: Mapping[str, Any] | None = None,
    **actor_options: Any,
) -> DataFrame:
    """`mapInArrow` with Ray's actors doing the work: lazy, and for streams too.

    The function takes one batch of up to `batch_size` rows, and returns or yields batches with the
    columns of `schema`. A class is built once in each actor, and then called. `concurrency` is the
    number of actors, or the least and the most; by default they follow the work. An actor reserves
    no CPU unless asked, since it works while a Spark task waits. `actor_options` are Ray's own,
    such as `memory`, `resources` and `runtime_env`.
    """
    if batch_size is not None and not _is_count(batch_size):
        raise ConfigError(f"map_in_ray: batch_size must be {_A_COUNT}, not {batch_size!r}.")
    bounds = _bounds(concurrency)
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.map_in_ray import Call, mapped_frame

    call = Call(
        function_or_class,
        batch_size and int(batch_size),
        batch_format,
        (tuple(fn_args or ()), dict(fn_kwargs or {})),
        (tuple(fn_constructor_args or ()), dict(fn_constructor_kwargs or {})),
    )
    options = {"num_cpus": num_cpus or 0, "num_gpus": num_gpus or 0, **actor_options}
    return mapped_frame(df, call, schema, bounds, options)


def _bounds(concurrency: Any) -> tuple[int, int | None]:
    if concurrency is None:
        return 1, None
    pair = concurrency if isinstance(concurrency, tuple | list) else (concurrency, concurrency)
    if len(pair) != 2 or not all(map(_is_count, pair)) or pair[0] > pair[1]:
        raise ConfigError(
            f"map_in_ray: concurrency must be {_A_COUNT}, or the least and the most as in (1, 8), "
            f"not {concurrency!r}."
        )
    return int(pair[0]), int(pair[1])


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


@functools.cache
def _require_rays_interfaces() -> None:
    from ray_on_spark.data.ray_catalog import EXTRAS, NEEDED
    from ray_on_spark.node.ray_compat.features import UnsupportedRay, require, warning_about

    try:
        require(NEEDED)
    except UnsupportedRay as error:
        raise TransferError(f"Data cannot be moved. {error}") from None
    if warning := warning_about(EXTRAS):
        logging.getLogger("ray_on_spark").warning("%s", warning)


def _require_data_extra() -> None:
    for module in ("pyarrow", "pandas"):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"Moving data needs {module}, which is not installed. "
                "Run: pip install 'ray-on-spark[data]'"
            )
