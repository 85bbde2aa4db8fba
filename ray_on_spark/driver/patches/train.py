"""Lets a cluster check the folder in which Ray Train or Tune is about to keep a run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import SourceText
from .patching import Patch, when_imported, wrapped

_WORDS = ("def _create_validation_file(self)", "self.storage_fs_path", "self.storage_filesystem")

STORAGE = OptionalFeature(
    "an early check of Train's and Tune's storage_path",
    SourceText("train/_internal/storage.py", _WORDS),
    SourceText("train/v2/_internal/execution/storage.py", _WORDS, since=(2, 43)),
)


@contextlib.contextmanager
def check_storage(check: Callable[[str], None]) -> Iterator[None]:
    """Calls `check` with each `storage_path` that is a local folder.

    Ray notices that a folder is not shared only at the first checkpoint, which may be hours into
    the run. Last seen in Ray 2.61.
    """

    def create_and_check(original: Callable[[Any], None], storage: Any) -> None:
        original(storage)
        if storage.storage_filesystem.type_name == "local":
            check(storage.storage_fs_path)

    def patches(module: ModuleType) -> Iterator[Patch]:
        yield wrapped(module.StorageContext, "_create_validation_file", create_and_check)

    with (
        when_imported("ray.train._internal.storage", STORAGE, patches),
        when_imported("ray.train.v2._internal.execution.storage", STORAGE, patches),
    ):
        yield
