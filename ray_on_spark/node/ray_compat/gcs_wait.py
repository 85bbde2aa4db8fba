"""Waits for the GCS's port, since a first try that comes too soon costs Ray a second's sleep."""

from __future__ import annotations

from typing import Any

from ..ports import wait_for_listener
from .features import Extra
from .interfaces import Name

GCS_WAIT = Extra(
    "a quick first connection to the GCS", Name("ray._private.node:Node._init_gcs_client")
)


def with_gcs_wait(base: Any) -> Any:
    class Node(base):
        def _init_gcs_client(self, *args: Any, **kwargs: Any) -> Any:
            with GCS_WAIT.attempt():
                host, _, port = self.gcs_address.rpartition(":")
                wait_for_listener(host.strip("[]"), int(port), timeout=5)
            return super()._init_gcs_client(*args, **kwargs)

    return Node if GCS_WAIT.is_available() else base
