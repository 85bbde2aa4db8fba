"""Whether a raylet has tasks in its own queue. Ray's demand leaves out those tied to one node.

How a raylet or the GCS is called over gRPC.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path
from typing import Any

# Raylets are never behind the proxy of the user's web traffic.
_OPTIONS = (("grpc.enable_http_proxy", 0),)


def channel_to(address: str) -> Any:
    import grpc

    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return grpc.insecure_channel(address, _OPTIONS)
    files = (os.environ[f"RAY_TLS_{it}"] for it in ("CA_CERT", "SERVER_KEY", "SERVER_CERT"))
    keys = grpc.ssl_channel_credentials(*(Path(it).read_bytes() for it in files))
    return grpc.secure_channel(address, keys, _OPTIONS)


def credentials() -> list[tuple[str, str]]:
    token = os.environ.get("RAY_AUTH_TOKEN")
    return [("authorization", f"Bearer {token}")] if token else []


# How often the raylet writes its state. Ray's own is ten seconds.
VARIABLES = {"RAY_debug_dump_period_milliseconds": "1000"}
_A_QUEUE = re.compile(r"^(Dispatch|Grant) queue length: [1-9]", re.MULTILINE)


def has_queued_tasks(ray_logs: Path, since: float) -> bool:
    """By what it wrote after that time. If this cannot tell, the worker returns only later."""
    state = ray_logs / "debug_state.txt"
    with contextlib.suppress(OSError):
        if state.stat().st_mtime > since:
            return bool(_A_QUEUE.search(state.read_text(errors="replace")))
    return False
