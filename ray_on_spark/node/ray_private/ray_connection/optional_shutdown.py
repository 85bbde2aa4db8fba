"""Disconnects this process from one cluster."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ..patching import replaced
from .optional_client_sessions import _end_client_session, _leads_to
from .optional_state import is_driver_of


def disconnect(address: str, client_port: int) -> None:
    """From that cluster only. Ray ends a process that stays connected to a head that is gone."""
    if client := sys.modules.get("ray.util.client"):
        host = address.rpartition(":")[0].strip("[]")
        for session in [it for it in client._all_contexts if _leads_to(it, host, client_port)]:
            _end_client_session(client, session)
    if is_driver_of(address):
        with sys.modules["ray._private.client_mode_hook"].disable_client_hook(), safe_shutdown():
            sys.modules["ray"].shutdown()


def safe_shutdown() -> contextlib.AbstractContextManager[None]:
    """Ray exits the process if another thread drops a reference while the core worker stops.

    Any thread may, by collecting garbage. So the core worker is put out of their reach first.
    """
    module = sys.modules["ray._private.worker"]
    usual = module.disconnect

    def disconnect_and_stop(*args: Any, **kwargs: Any) -> None:
        usual(*args, **kwargs)
        worker = module.global_worker
        if worker.mode == module.SCRIPT_MODE and hasattr(worker, "core_worker"):
            vars(worker).pop("core_worker").shutdown_driver()

    return replaced(module, "disconnect", disconnect_and_stop)
