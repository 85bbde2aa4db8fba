"""What is checked before the first transfer."""

from __future__ import annotations

from ..node.ray_compat.interfaces import Name
from . import ray_compat
from .remote.ray_compat import INTERFACES

_STORE = "ray.experimental.internal_kv"
EXTRAS = (ray_compat.SHORTCUTS,)
NEEDED = (
    *INTERFACES,
    Name(f"{_STORE}:_internal_kv_get", call=(1, "namespace")),
    Name(f"{_STORE}:_internal_kv_put", call=(2, "overwrite", "namespace")),
)
