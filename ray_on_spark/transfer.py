"""Hand data between Spark and Ray, without passing it through the driver."""

from __future__ import annotations

import functools
import importlib.util
from typing import TYPE_CHECKING

from ray_on_spark.errors import ConfigError, TransferError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame
    from ray.data import Dataset


def to_ray(df: DataFrame) -> Dataset:
    """Evaluate a DataFrame now, into the object stores of the active cluster's workers.

    Every row arrives once, in partition order. Memory is freed when the Dataset is dropped.
    """
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.into_ray import dataset_from

    return dataset_from(df)


def to_spark(ds: Dataset) -> DataFrame:
    """Execute a Dataset now, and return a DataFrame that reads its blocks from Ray's nodes.

    The DataFrame can be evaluated any number of times while the cluster runs. Memory is freed
    when it, and every DataFrame and view made from it, is dropped.
    """
    _require_data_extra()
    _require_rays_interfaces()
    from ray_on_spark.data.into_spark import dataframe_from

    return dataframe_from(ds)


@functools.cache
def _require_rays_interfaces() -> None:
    from ray_on_spark.node.ray_private.kinds import UnsupportedRay, require
    from ray_on_spark.node.ray_private.ray_data.catalog import NEEDED

    try:
        require(NEEDED)
    except UnsupportedRay as error:
        raise TransferError(f"Data cannot be moved. {error}") from None


def _require_data_extra() -> None:
    for module in ("pyarrow", "pandas"):
        if importlib.util.find_spec(module) is None:
            raise ConfigError(
                f"Moving data needs {module}, which is not installed. "
                "Run: pip install 'ray-on-spark[data]'"
            )
