"""Whether this process has Ray, and which cluster it is connected to."""

from __future__ import annotations

import sys

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import Name

DRIVER_STATE = OptionalFeature(
    "a direct look at which cluster this process is connected to",
    Name("ray._private.worker:global_worker.connected"),
    Name("ray._private.worker:global_worker.node"),
)


def is_imported() -> bool:
    """Wholly: another thread may be halfway through."""
    spec = getattr(sys.modules.get("ray"), "__spec__", None)
    return spec is not None and not getattr(spec, "_initializing", False)


def is_connected() -> bool:
    """To any cluster."""
    ray = sys.modules.get("ray")
    return bool(ray and getattr(ray, "is_initialized", bool)())


def is_driver_of(address: str) -> bool:
    if not is_imported():
        return False
    with DRIVER_STATE.attempt():
        worker = sys.modules["ray._private.worker"].global_worker
        return bool(worker.connected and worker.node and worker.node.gcs_address == address)
    ray = sys.modules["ray"]
    if not is_connected() or ray.util.client.ray.is_connected():
        return False
    return bool(ray.get_runtime_context().gcs_address == address)
