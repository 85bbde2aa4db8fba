"""Shows a cluster each local folder in which Train or Tune is about to keep a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import SourceText
from ...node.ray_compat.patching import replaced
from .library_patch import LibraryPatch

_WORDS = ("def _create_validation_file(self)", "self.storage_fs_path", "self.storage_filesystem")
STORAGE = OptionalFeature(
    "an early check of Train's and Tune's storage_path",
    SourceText("train/_internal/storage.py", _WORDS),
    SourceText("train/v2/_internal/execution/storage.py", _WORDS, since=(2, 43)),
)


def storage_checked_by(check: Callable[[str], None]) -> contextlib.AbstractContextManager[None]:
    return _PATCH.applied_for(check)


def _patch(module: ModuleType, undoing: contextlib.ExitStack) -> None:
    usual = module.StorageContext._create_validation_file

    def create_and_check(storage: Any) -> None:
        usual(storage)
        if storage.storage_filesystem.type_name == "local" and (check := _PATCH.newest()):
            check(storage.storage_fs_path)

    patch = replaced(module.StorageContext, "_create_validation_file", create_and_check)
    undoing.enter_context(patch)


_PATCH: LibraryPatch[Callable[[str], None]] = LibraryPatch(
    STORAGE,
    {"ray.train._internal.storage": _patch, "ray.train.v2._internal.execution.storage": _patch},
)
