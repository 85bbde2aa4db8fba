"""How a raylet or the GCS is called over gRPC."""

from __future__ import annotations

import os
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
