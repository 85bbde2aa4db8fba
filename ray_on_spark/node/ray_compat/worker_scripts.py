"""Has the releases whose Serve leaves a port open start workers through `serve_guard_worker`.

Has a head without a dashboard start its Python workers through `train_lookup_worker`.

Has the raylet start its Python workers through `shedding_worker`, where a node asks for that.

Has the raylet start each Python worker through a script of ours, which then runs the next.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import serve_guard_worker, train_lookup_worker, worker_wrapper
from .features import OptionalFeature, require
from .installation import release
from .interfaces import Attribute, Interface, Name, SourceText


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


SHEDDING = OptionalFeature(
    "an object store that YARN does not count again for each process",
    *worker_script_interfaces(),
)


def with_shedding_workers(base: Any) -> Any:
    if worker_wrapper.STORE_SIZE not in os.environ or not SHEDDING.is_available():
        return base
    script, variable = worker_wrapper.__file__, worker_wrapper.RAYS_SCRIPT
    return with_worker_script(base, script, variable, SHEDDING.attempt)


_SINCE = (2, 49)
TRAIN_LOOKUP = OptionalFeature(
    "Ray Train without a dashboard",
    *worker_script_interfaces(_SINCE),
    Name("ray._private.state:actors", call=(1,), since=_SINCE),
    SourceText("train/v2/_internal/state/util.py", ("def is_actor_alive(",), since=_SINCE),
)


def with_train_lookup(base: Any) -> Any:
    if release() < _SINCE or not TRAIN_LOOKUP.is_available():
        return base
    script, variable = train_lookup_worker.__file__, train_lookup_worker.NEXT_SCRIPT
    return with_worker_script(base, script, variable, TRAIN_LOOKUP.attempt)


OPEN_FROM, OPEN_BEFORE = (2, 54), (2, 58)
_INTERCEPTORS = "_private/authentication/grpc_authentication_*_interceptor.py"
_INTERFACES = (
    *worker_script_interfaces(),
    SourceText(
        _INTERCEPTORS, ("AsyncAuthenticationServerInterceptor", "get_async_auth_interceptors")
    ),
)


def with_serve_guard(base: Any) -> Any:
    if os.environ.get("RAY_AUTH_MODE") != "token" or not OPEN_FROM <= release() < OPEN_BEFORE:
        return base
    require(_INTERFACES)
    return with_worker_script(base, serve_guard_worker.__file__, serve_guard_worker.NEXT_SCRIPT)
