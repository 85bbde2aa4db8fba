"""Has `ray.data.from_spark` and `Dataset.to_spark` call us, where they would miss RayDP.

Ray's functions stay the same objects and get other code, so a name that was bound earlier follows.
"""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..import_hook import after_import
from ..interfaces import Wording
from ..kinds import Extra, warning_about
from ..patching import replaced

SPARK_CALLS = Extra(
    "ray.data.from_spark and Dataset.to_spark",
    Wording("data/read_api.py", ("def from_spark(",)),
    Wording("data/dataset.py", ("def to_spark(",)),
)
_answers: dict[str, Callable[..., Any]] = {}
_clusters: set[object] = set()  # one may start inside another, and either may end first
_patches = contextlib.ExitStack()
_lock = threading.RLock()


@contextlib.contextmanager
def spark_calls_answered(
    from_spark: Callable[..., Any], to_spark: Callable[..., Any]
) -> Iterator[None]:
    """Each gets the arguments of Ray's function of that name."""
    cluster = object()
    with _lock:
        _answers.update(from_spark=from_spark, to_spark=to_spark)
        _clusters.add(cluster)
    try:
        with after_import("ray.data", _patch):
            yield
    finally:
        with _lock:
            _clusters.remove(cluster)
            if not _clusters:
                _patches.close()


def _patch(data: ModuleType) -> None:
    with _lock:
        if not _clusters or _has_raydp() or not SPARK_CALLS.is_available():
            return
        with SPARK_CALLS.attempt():
            _give_code(data.from_spark, _from_spark)
            _give_code(data.Dataset.to_spark, _to_spark)
            return
        # The warning about all other losses may have been given already.
        logging.getLogger("ray_on_spark").warning("%s", warning_about([SPARK_CALLS]))


def _has_raydp() -> bool:
    if sys.modules.get("raydp"):
        return True
    spec = importlib.util.find_spec("raydp")
    return bool(spec and spec.origin)  # any folder of that name has a spec


def _give_code(function: Any, donor: Any) -> None:
    function = inspect.unwrap(function)
    if function.__code__ is not donor.__code__:
        _patches.enter_context(replaced(function, "__signature__", inspect.signature(function)))
        _patches.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = donor.__code__


# These two run with the globals of Ray's modules, so they must import what they use.
def _from_spark(*args: Any, **kwargs: Any) -> Any:
    from ray_on_spark.node.ray_private.ray_connection.optional_spark_calls import _answers

    return _answers["from_spark"](*args, **kwargs)


def _to_spark(*args: Any, **kwargs: Any) -> Any:
    from ray_on_spark.node.ray_private.ray_connection.optional_spark_calls import _answers

    return _answers["to_spark"](*args, **kwargs)
