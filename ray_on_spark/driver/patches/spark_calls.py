"""Has `ray.data.from_spark` and `Dataset.to_spark` call us, where they would miss RayDP.

Ray's functions stay the same objects and get other code, so a name that was bound earlier follows.
"""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import SourceText
from ...node.ray_compat.patching import replaced
from .library_patch import LibraryPatch

SPARK_CALLS = OptionalFeature(
    "ray.data.from_spark and Dataset.to_spark",
    SourceText("data/read_api.py", ("def from_spark(",)),
    SourceText("data/dataset.py", ("def to_spark(",)),
)


def spark_calls_answered(
    from_spark: Callable[..., Any], to_spark: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Each gets the arguments of Ray's function of that name."""
    return _PATCH.applied_for({"from_spark": from_spark, "to_spark": to_spark})


def _patch(data: ModuleType, undoing: contextlib.ExitStack) -> None:
    if not _has_raydp():
        _give_code(data.from_spark, _from_spark, undoing)
        _give_code(data.Dataset.to_spark, _to_spark, undoing)


_PATCH: Any = LibraryPatch(SPARK_CALLS, {"ray.data": _patch})


def _has_raydp() -> bool:
    if sys.modules.get("raydp"):
        return True
    spec = importlib.util.find_spec("raydp")
    return bool(spec and spec.origin)  # any folder of that name has a spec


def _give_code(function: Any, donor: Any, undoing: contextlib.ExitStack) -> None:
    function = inspect.unwrap(function)
    undoing.enter_context(replaced(function, "__signature__", inspect.signature(function)))
    undoing.callback(setattr, function, "__code__", function.__code__)
    function.__code__ = donor.__code__


# These two run with the globals of Ray's modules, so they must import what they use.
def _from_spark(*args: Any, **kwargs: Any) -> Any:
    from ray_on_spark.driver.patches.spark_calls import _PATCH

    return _PATCH.newest()["from_spark"](*args, **kwargs)


def _to_spark(*args: Any, **kwargs: Any) -> Any:
    from ray_on_spark.driver.patches.spark_calls import _PATCH

    return _PATCH.newest()["to_spark"](*args, **kwargs)
