"""Keeps what a process says before it opens its own log, such as a failed import."""

from __future__ import annotations

import functools
import subprocess
import sys
from typing import Any

from .features import Extra
from .interfaces import Name

EARLY_ERRORS = Extra(
    "the errors of processes that die as they start",
    Name("ray._private.services:start_ray_process", parameters=("stderr_file",)),
)


def keep_early_errors() -> None:
    if not EARLY_ERRORS.is_available():
        return
    from ray._private import services

    spawn = services.start_ray_process

    @functools.wraps(spawn)
    def spawn_audibly(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("stderr_file") == subprocess.DEVNULL:
            kwargs["stderr_file"] = sys.stderr
        return spawn(*args, **kwargs)

    services.start_ray_process = spawn_audibly
