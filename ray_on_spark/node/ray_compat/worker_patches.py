"""Decides which patches a node's Python workers need. `worker_wrapper.py` applies them.

Each `with_` function takes Ray's node class. If the node needs that patch, it returns a subclass
whose raylet starts its Python workers through the wrapper.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from . import worker_wrapper as wrapper
from .features import OptionalFeature, require
from .installation import release
from .interfaces import Attribute, Interface, Name, SourceText


def _wrapper_interfaces(since: tuple[int, ...] = ()) -> tuple[Interface, ...]:
    return (
        Name("ray._private.node:Node.start_raylet", since=since),
        Attribute("ray._private.parameter:RayParams", ("worker_path",), since=since),
    )


STORE_UNMAPPING = OptionalFeature(
    "an object store that YARN does not count again for each process", *_wrapper_interfaces()
)
_TRAIN_SINCE = (2, 49)
TRAIN_LOOKUP = OptionalFeature(
    "Ray Train without a dashboard",
    *_wrapper_interfaces(_TRAIN_SINCE),
    Name("ray._private.state:actors", call=(1,), since=_TRAIN_SINCE),
    SourceText("train/v2/_internal/state/util.py", ("def is_actor_alive(",), since=_TRAIN_SINCE),
)
_SERVE_IS_OPEN_FROM, _SERVE_IS_OPEN_BEFORE = (2, 54), (2, 58)
_SERVE_GUARD_NEEDS = (
    *_wrapper_interfaces(),
    SourceText(
        "_private/authentication/grpc_authentication_*_interceptor.py",
        ("AsyncAuthenticationServerInterceptor", "get_async_auth_interceptors"),
    ),
)


def with_store_unmapping(base: Any) -> Any:
    """Keeps the object store's pages out of each Python worker's RSS, if the driver asked for it.

    YARN adds up the RSS of a container's processes, so it counts a page of the store once for
    every process that has read it. No release of Ray changes that.
    """
    if wrapper.STORE_SIZE not in os.environ or not STORE_UNMAPPING.is_available():
        return base
    return _with_patch(base, wrapper.UNMAP_STORE, STORE_UNMAPPING.attempt)


def with_train_lookup(base: Any) -> Any:
    """Makes Ray Train ask the GCS whether an actor is alive. For a head with no dashboard up.

    From Ray 2.49, and as of 2.61, Train's watchdogs run on the head and ask the dashboard.
    Without one they hang, and then fail. One that starts on first use may be too slow for them.
    """
    if release() < _TRAIN_SINCE or not TRAIN_LOOKUP.is_available():
        return base
    return _with_patch(base, wrapper.TRAIN_LOOKUP, TRAIN_LOOKUP.attempt)


def with_serve_guard(base: Any) -> Any:
    """Makes a Serve replica's gRPC port require Ray's token. This patch is not optional.

    In Ray 2.54 to 2.57, Serve opens that port to everyone, and unpickles what arrives.
    """
    is_open = _SERVE_IS_OPEN_FROM <= release() < _SERVE_IS_OPEN_BEFORE
    if os.environ.get("RAY_AUTH_MODE") != "token" or not is_open:
        return base
    require(_SERVE_GUARD_NEEDS)
    return _with_patch(base, wrapper.GUARD_SERVE)


def _with_patch(
    base: Any, patch: str, attempt: Callable[[], AbstractContextManager[None]] = nullcontext
) -> Any:
    class Node(base):
        def start_raylet(self, *args: Any, **kwargs: Any) -> Any:
            with attempt():
                params = self._ray_params
                if params.worker_path != wrapper.__file__:  # this is the node's first patch
                    os.environ[wrapper.RAYS_SCRIPT] = params.worker_path
                    os.environ[wrapper.PATCHES] = ""
                    params.worker_path = wrapper.__file__
                os.environ[wrapper.PATCHES] += f" {patch}"
            return super().start_raylet(*args, **kwargs)

    return Node
