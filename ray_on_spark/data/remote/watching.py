"""Notes what a function does with its input, since its result alone does not always tell."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


class WatchedDict(dict):
    """A batch or a row that adds to `asked` the columns that are taken from it by name."""

    def __init__(self, columns: Mapping[str, Any], asked: set[str]) -> None:
        super().__init__(columns)
        self._asked = asked

    def __getitem__(self, name: str) -> Any:
        self._asked.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._asked.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self._asked.add(name)
        return super().pop(name, *default)

    def copy(self) -> "WatchedDict":
        return WatchedDict(self, self._asked)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class RoundedArray(np.ndarray):
    """Floats that stand for larger integers. Adding 1 to them may change nothing."""

    on_arithmetic: Callable[[], None]

    def __array_finalize__(self, parent: Any) -> None:
        self.on_arithmetic = getattr(parent, "on_arithmetic", lambda: None)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if ufunc not in (np.isnan, np.isfinite):
            self.on_arithmetic()
        if "out" in options:
            options["out"] = tuple(map(unwatched, options["out"]))
        return getattr(ufunc, method)(*map(unwatched, inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unwatched(self).__reduce_ex__(protocol)


def unwatched(values: Any) -> Any:
    return values.view(np.ndarray) if isinstance(values, RoundedArray) else values
