"""Whether this process has Ray, and which cluster it is connected to."""

from __future__ import annotations

import sys


def is_imported() -> bool:
    return hasattr(sys.modules.get("ray._private.worker"), "disconnect")


def is_connected() -> bool:
    """To any cluster."""
    ray = sys.modules.get("ray")
    return bool(ray and getattr(ray, "is_initialized", bool)())


def is_driver_of(address: str) -> bool:
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return bool(worker and worker.connected and worker.node and worker.node.gcs_address == address)
