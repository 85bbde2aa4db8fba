"""Keeps what Ray's core prints about an orderly close from the user."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Holds back standard error, and then passes on all but Ray's cries about lost objects."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a host may have closed it
            real = stack.enter_context(open(os.dup(2), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
            os.dup2(held.fileno(), 2)
            stack.callback(_pass_on, held, real)
        yield


def _pass_on(held: Any, real: Any) -> None:
    with contextlib.suppress(OSError):
        os.dup2(real.fileno(), 2)
        held.seek(0)
        real.writelines(line for line in held if b"Attempting to recover" not in line)
        real.flush()
