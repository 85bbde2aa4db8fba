"""What is checked before the first transfer."""

from __future__ import annotations

from ..interfaces import Name
from . import needed_datasets, optional_shortcuts

_STORE = "ray.experimental.internal_kv"
EXTRAS = (optional_shortcuts.SHORTCUTS,)
NEEDED = (
    *needed_datasets.INTERFACES,
    Name(f"{_STORE}:_internal_kv_get", call=(1, "namespace")),
    Name(f"{_STORE}:_internal_kv_put", call=(2, "overwrite", "namespace")),
)
