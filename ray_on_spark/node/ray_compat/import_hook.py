"""Acts on a module as soon as the user has imported it, without importing it for them."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[ModuleType], None]


@contextlib.contextmanager
def after_import(name: str, action: _Action) -> Iterator[None]:
    """`action` runs now, or before the import returns. It may run twice, or just after the end."""
    finder = _Finder(name, action)
    # New lists, since another thread may be going through the old one.
    sys.meta_path = [finder, *sys.meta_path]
    try:
        # An import that is under way has passed the finder, and may not be in sys.modules yet.
        importlib._bootstrap._lock_unlock_module(name)  # type: ignore[attr-defined]
        if module := sys.modules.get(name):
            action(module)
        yield
    finally:
        sys.meta_path = [it for it in sys.meta_path if it is not finder]


class _Finder:
    def __init__(self, name: str, action: _Action) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders: list[Any] = sys.meta_path
        if name != self._name or self not in finders:
            return None
        for later in finders[finders.index(self) + 1 :]:
            if hasattr(later, "find_spec") and (spec := later.find_spec(name, path, target)):
                spec.loader = spec.loader and _Loader(spec.loader, self._action)
                return spec
        return None


class _Loader:
    def __init__(self, usual: Any, action: _Action) -> None:
        self._usual = usual
        self._action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._usual  # so that no trace of us stays
        self._usual.exec_module(module)
        self._action(module)
