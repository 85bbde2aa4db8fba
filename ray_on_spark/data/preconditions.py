"""What is checked before a transfer: its arguments, and the libraries that it needs.

This module is imported first, so it must load without pyarrow and pandas.
"""

from __future__ import annotations

import functools
import importlib.util
import logging
import numbers
from typing import Any

from ray_on_spark.errors import ConfigError, TransferError

_A_COUNT = "a whole number above 0"


def require_libraries() -> None:
    _require_data_extra()
    _require_rays_interfaces()


def require_count(argument: str, value: object) -> None:
    if value is not None and not _is_count(value):
        raise ConfigError(f"{argument} must be {_A_COUNT}, not {value!r}.")


def concurrency_bounds(concurrency: Any) -> tuple[int, int | None]:
    """The least and the most actors of `map_in_ray`. None means no limit."""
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
    from ray_on_spark.data.ray_compat import EXTRAS, NEEDED
    from ray_on_spark.node.ray_compat.features import require, warning_about
    from ray_on_spark.node.ray_compat.installation import UnsupportedRay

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
