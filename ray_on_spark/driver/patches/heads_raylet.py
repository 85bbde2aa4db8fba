"""Has `ray.init()` attach to the head's raylet.

Before Ray 2.54 it takes any that has the driver's address. That may be a worker's, and Ray then
ends the driver's process when that worker goes.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.installation import release
from ...node.ray_compat.interfaces import Name
from ...node.ray_compat.patching import replaced

_PREFERS_THE_HEAD_SINCE = (2, 54)
_CHOOSER = "get_node_to_connect_for_driver"
HEADS_RAYLET = OptionalFeature(
    "a driver that outlives the workers on its own host",
    Name(f"ray._private.services:{_CHOOSER}"),
    Name("ray._private.services:get_node", call=(2,)),
)


def attached_to_head(address: str, ray_node_id: str) -> contextlib.AbstractContextManager[None]:
    """On such a release it imports Ray, since this must be in place before the user's call."""
    if release() >= _PREFERS_THE_HEAD_SINCE or not HEADS_RAYLET.is_available():
        return contextlib.nullcontext()
    services = sys.modules["ray._private.services"]
    usual = getattr(services, _CHOOSER)

    def choose(gcs_address: str, node_ip_address: str) -> Any:
        if gcs_address == address:
            return services.get_node(gcs_address, ray_node_id)
        return usual(gcs_address, node_ip_address)

    return replaced(services, _CHOOSER, choose)
