"""How every patch is applied and undone.

A patch is a context manager. Undoing it restores what it replaced, unless someone else has patched
the same attribute since. Their patch then stays, and ours only passes calls through.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from ...node.ray_compat.features import OptionalFeature, warning_about
from ...node.ray_compat.import_hook import after_import
from ...node.ray_compat.patching import replaced

Patch = contextlib.AbstractContextManager[None]


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of `owner.name` to `wrapper`, with the original function as first argument."""
    original, is_active = getattr(owner, name), True

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    with replaced(owner, name, patched):
        try:
            yield
        finally:
            is_active = False


@contextlib.contextmanager
def when_imported(
    name: str,
    feature: OptionalFeature,
    patches_for: Callable[[ModuleType], Iterable[Patch]],
) -> Iterator[None]:
    """Patches a module now if it is imported, or else before the user's `import` of it returns.

    Importing it here would add seconds to every start. Nothing is patched if the installed Ray
    lacks what `feature` needs, and a patch that fails costs a warning, never the user's import.
    """
    lock, applied, is_due = threading.RLock(), contextlib.ExitStack(), True

    def apply(module: ModuleType) -> None:
        nonlocal is_due
        with lock:
            was_due, is_due = is_due, False  # the hook may call twice, or just after the end
            if not was_due or not feature.is_available():
                return
            with feature.attempt(), contextlib.ExitStack() as so_far:
                for patch in patches_for(module):
                    so_far.enter_context(patch)
                applied.push(so_far.pop_all())
                return
        warn_about([feature])

    try:
        with after_import(name, apply):
            yield
    finally:
        with lock:
            is_due = False
            applied.close()


def warn_about(features: Iterable[OptionalFeature]) -> None:
    if warning := warning_about(features):
        logging.getLogger("ray_on_spark").warning("%s", warning)
