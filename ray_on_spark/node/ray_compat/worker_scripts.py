"""Has the raylet start each Python worker through a script of ours, which then runs the next."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .interfaces import Attribute, Interface, Name


def worker_script_interfaces(since: tuple[int, ...] = ()) -> tuple[Interface, ...]:
    return (
        Name("ray._private.node:Node.start_raylet", since=since),
        Attribute("ray._private.parameter:RayParams", ("worker_path",), since=since),
    )


def with_worker_script(
    base: Any,
    script: str,
    variable: str,
    attempt: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Any:
    """The script finds the path of the next in `variable`. An optional one gives its `attempt`."""

    class Node(base):
        def start_raylet(self, *args: Any, **kwargs: Any) -> Any:
            with attempt():
                os.environ[variable] = self._ray_params.worker_path
                self._ray_params.worker_path = script
            return super().start_raylet(*args, **kwargs)

    return Node
