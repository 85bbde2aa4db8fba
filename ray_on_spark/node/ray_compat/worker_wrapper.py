"""A script that applies patches to one of Ray's Python workers, and then runs Ray's own script.

`worker_patches.py` decides which patches a node needs, and says why. A node that needs none does
not use this script. It runs at the start of every Python worker, so it imports nothing slow.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import runpy
import sys
import threading
import time
from typing import Any

RAYS_SCRIPT = "RAY_ON_SPARK_WORKER_SCRIPT"
PATCHES = "RAY_ON_SPARK_WORKER_PATCHES"  # some of the next three, separated by spaces
UNMAP_STORE, GUARD_SERVE, TRAIN_LOOKUP = "unmap-store", "guard-serve", "train-lookup"
STORE_SIZE = "RAY_ON_SPARK_STORE_BYTES"

_SECONDS_BETWEEN_UNMAPPINGS = 0.5
_SHARED_MAPPING = rb"(?m)^(\w+)-(\w+) rw-s .*/plasma\w{6} \(deleted\)$"


def main() -> None:
    patches, hooks = os.environ[PATCHES].split(), {}
    if UNMAP_STORE in patches:
        size = int(os.environ[STORE_SIZE])
        threading.Thread(target=_keep_unmapping_store, args=[size], daemon=True).start()
    if GUARD_SERVE in patches:
        hooks["ray.serve._private.replica"] = _require_token
        hooks["ray.serve._private.request_router.replica_wrapper"] = _require_token
    if TRAIN_LOOKUP in patches:
        hooks["ray.train.v2._internal.state.util"] = _look_up_actors_in_gcs
    with contextlib.ExitStack() as stack:
        if hooks:
            # This finds the file beside this script. A user's module may have the same name.
            from import_hook import after_import  # type: ignore[import-not-found]

            del sys.modules["import_hook"]
            for module, patch in hooks.items():
                stack.enter_context(after_import(module, patch))
        sys.argv[0] = os.environ[RAYS_SCRIPT]
        sys.path[0] = os.path.dirname(sys.argv[0])
        runpy.run_path(sys.argv[0], run_name="__main__")


def _keep_unmapping_store(size: int) -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_UNMAPPINGS)
        _unmap_store(size)


def _unmap_store(size: int) -> None:
    """Drops the store's pages from this process's RSS. The next read maps them in again."""
    with open("/proc/self/maps", "rb") as maps:
        found = [(int(a, 16), int(b, 16)) for a, b in re.findall(_SHARED_MAPPING, maps.read())]
    # The size tells the store from the mappings of objects that did not fit in it. Those can go
    # at any moment, and private memory that had taken their place would be zeroed.
    for start, end in found:
        if abs(end - start - size) <= 2 * mmap.PAGESIZE:
            where, length = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(where, length, mmap.MADV_DONTNEED)


def _require_token(module: Any) -> None:
    """Makes the gRPC servers of a Serve module check Ray's token, and its channels send it."""
    import grpc
    from ray._private.authentication import grpc_authentication_client_interceptor as client
    from ray._private.authentication import grpc_authentication_server_interceptor as server

    def serve(**options: Any) -> Any:
        checks = [server.AsyncAuthenticationServerInterceptor()]
        return grpc.aio.server(interceptors=checks, **options)

    def call(address: str, **options: Any) -> Any:
        senders = client.get_async_auth_interceptors()
        return grpc.aio.insecure_channel(address, interceptors=senders, **options)

    module.grpc = _ModuleView(grpc, aio=_ModuleView(grpc.aio, server=serve, insecure_channel=call))


class _ModuleView:
    """Stands in for a module, with some names replaced. The module itself is not changed."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _look_up_actors_in_gcs(module: Any) -> None:
    module.is_actor_alive = _is_actor_alive


def _is_actor_alive(actor_id: str, timeout: float) -> bool:
    from ray._private.state import actors

    return bool(actors(actor_id).get("State", "DEAD") != "DEAD")


if __name__ == "__main__":
    main()
