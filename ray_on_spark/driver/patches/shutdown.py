"""Disconnects this process from one cluster."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import Name
from ...node.ray_compat.patching import replaced
from .client_sessions import end_client_sessions
from .state import is_driver_of, is_imported

SAFE_SHUTDOWN = OptionalFeature(
    "a guard against Ray ending this process as it disconnects",
    Name("ray._private.worker:disconnect"),
    Name("ray._private.worker:SCRIPT_MODE"),
    Name("ray._private.worker:global_worker.mode"),
    Name("ray._raylet:CoreWorker.shutdown_driver", call=(1,)),
)
DRIVER_ONLY_SHUTDOWN = OptionalFeature(
    "a close that spares Ray Client sessions with other clusters",
    Name("ray._private.client_mode_hook:disable_client_hook", call=(0,)),
)


def disconnect(address: str, client_port: int) -> None:
    """From that cluster only. Ray ends a process that stays connected to a head that is gone."""
    if not is_imported():
        return
    end_client_sessions(address.rpartition(":")[0].strip("[]"), client_port)
    if is_driver_of(address):
        with _without_client_hook(), safe_shutdown():
            sys.modules["ray"].shutdown()


def safe_shutdown() -> contextlib.AbstractContextManager[None]:
    """Ray exits the process if another thread drops a reference while the core worker stops.

    Any thread may, by collecting garbage. So the core worker is put out of their reach first.
    """
    if not SAFE_SHUTDOWN.is_available():
        return contextlib.nullcontext()
    module = sys.modules["ray._private.worker"]
    usual = module.disconnect

    def disconnect_and_stop(*args: Any, **kwargs: Any) -> None:
        usual(*args, **kwargs)
        worker = module.global_worker
        if worker.mode == module.SCRIPT_MODE and "core_worker" in vars(worker):
            vars(worker).pop("core_worker").shutdown_driver()

    return replaced(module, "disconnect", disconnect_and_stop)


def _without_client_hook() -> contextlib.AbstractContextManager[None]:
    if not DRIVER_ONLY_SHUTDOWN.is_available():
        return contextlib.nullcontext()
    return sys.modules["ray._private.client_mode_hook"].disable_client_hook()
