"""Ray's key-value store.

This module travels by value to hosts that have only Ray, so it imports nothing of ours. For that
reason its interfaces are listed in `catalog`.
"""

from __future__ import annotations

from ray.experimental import internal_kv

_NAMESPACE = "ray_on_spark"


def stored(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def store_if_new(key: str, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_NAMESPACE)
