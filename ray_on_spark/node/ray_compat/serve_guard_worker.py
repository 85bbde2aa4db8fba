"""A script that is Ray's Python worker, in which a Serve replica's gRPC port asks for the token.

Serve itself opens that port to everyone, and unpickles what arrives.
"""

from __future__ import annotations

import os
import runpy
import sys
from typing import Any

NEXT_SCRIPT = "RAY_ON_SPARK_SCRIPT_AFTER_SERVE_GUARD"


class _Changed:
    """A module as one other module sees it, with some names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        self._module = module
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _use_token(module: Any) -> None:
    import grpc
    from ray._private.authentication import grpc_authentication_client_interceptor as client
    from ray._private.authentication import grpc_authentication_server_interceptor as server

    def serve(**options: Any) -> Any:
        checks = [server.AsyncAuthenticationServerInterceptor()]
        return grpc.aio.server(interceptors=checks, **options)

    def call(address: str, **options: Any) -> Any:
        senders = client.get_async_auth_interceptors()
        return grpc.aio.insecure_channel(address, interceptors=senders, **options)

    module.grpc = _Changed(grpc, aio=_Changed(grpc.aio, server=serve, insecure_channel=call))


if __name__ == "__main__":
    from import_hook import after_import  # type: ignore[import-not-found]  # beside this script

    del sys.modules["import_hook"]  # a user's module may have that name
    sys.argv[0] = os.environ[NEXT_SCRIPT]
    sys.path[0] = os.path.dirname(sys.argv[0])
    with (
        after_import("ray.serve._private.replica", _use_token),
        after_import("ray.serve._private.request_router.replica_wrapper", _use_token),
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")
