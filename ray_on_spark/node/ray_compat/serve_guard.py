"""Has the releases whose Serve leaves a port open start workers through `serve_guard_worker`."""

from __future__ import annotations

import os
from typing import Any

from . import serve_guard_worker
from .features import require
from .installation import release
from .interfaces import Wording
from .worker_scripts import with_worker_script, worker_script_interfaces

OPEN_FROM, OPEN_BEFORE = (2, 54), (2, 58)
_INTERCEPTORS = "_private/authentication/grpc_authentication_*_interceptor.py"
_INTERFACES = (
    *worker_script_interfaces(),
    Wording(_INTERCEPTORS, ("AsyncAuthenticationServerInterceptor", "get_async_auth_interceptors")),
)


def with_serve_guard(base: Any) -> Any:
    if os.environ.get("RAY_AUTH_MODE") != "token" or not OPEN_FROM <= release() < OPEN_BEFORE:
        return base
    require(_INTERFACES)
    return with_worker_script(base, serve_guard_worker.__file__, serve_guard_worker.NEXT_SCRIPT)
