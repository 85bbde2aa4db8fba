"""A change to one of Ray's libraries, from when the user imports it until the last cluster ends."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Generic, TypeVar

from ...node.ray_compat.features import OptionalFeature, warning_about
from ...node.ray_compat.import_hook import after_import

_Cluster = TypeVar("_Cluster")
Patcher = Callable[[ModuleType, contextlib.ExitStack], None]


class LibraryPatch(Generic[_Cluster]):
    """Each patcher gets its module once, and a stack on which to put the undoing."""

    def __init__(self, extra: OptionalFeature, patchers: dict[str, Patcher]) -> None:
        self._extra = extra
        self._patchers = patchers
        self._clusters: list[_Cluster] = []  # one may start inside another, and either end first
        self._patched: set[str] = set()
        self._undoing = contextlib.ExitStack()
        self._lock = threading.RLock()

    def newest(self) -> _Cluster | None:
        return next(reversed(self._clusters), None)

    @contextlib.contextmanager
    def applied_for(self, cluster: _Cluster) -> Iterator[None]:
        with self._lock:
            self._clusters = [*self._clusters, cluster]
        try:
            with contextlib.ExitStack() as hooks:
                for name in self._patchers:
                    hooks.enter_context(after_import(name, self._patch))
                yield
        finally:
            with self._lock:
                self._clusters = [it for it in self._clusters if it is not cluster]
                if not self._clusters:
                    self._patched.clear()
                    self._undoing.close()

    def _patch(self, module: ModuleType) -> None:
        name = module.__name__
        with self._lock:
            if not self._clusters or name in self._patched or not self._extra.is_available():
                return
            self._patched.add(name)
            with self._extra.attempt():
                self._patchers[name](module, self._undoing)
                return
        # The warning about all other losses may have been given already.
        logging.getLogger("ray_on_spark").warning("%s", warning_about([self._extra]))
