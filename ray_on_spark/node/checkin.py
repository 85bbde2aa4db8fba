"""A node's calls to the job server. Standard library only, and never through a proxy."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
from typing import Any

from .spec import NodeSpec

_TIMEOUT = 4.0


class OwnerGone(Exception):
    """Nothing of this cluster is listening any more."""


def post(spec: NodeSpec, route: str, **body: Any) -> dict[str, Any] | None:
    """None when the server is busy or out of reach, which is no reason to leave."""
    connection = http.client.HTTPConnection(spec.server_host, spec.server_port, timeout=_TIMEOUT)
    try:
        connection.request(
            "POST",
            "/" + route,
            json.dumps({"node_id": spec.node_id, "attempt": spec.attempt, **body}).encode(),
            {"Authorization": f"Bearer {spec.secret}", "Content-Type": "application/json"},
        )
        response = connection.getresponse()
        if response.status == 401:
            raise OwnerGone("another server has its port")
        return dict(json.load(response)) if response.status == 200 else None
    except ConnectionRefusedError as error:
        raise OwnerGone(str(error)) from None
    except (OSError, http.client.HTTPException, ValueError):
        if body.get("ray_node_id"):  # before that, the head may not be listening yet
            # A forked child of a dead driver keeps the server's port open, so calls only time out.
            check_head(spec)
        return None
    finally:
        connection.close()


def report_exit(spec: NodeSpec, report: dict[str, Any]) -> str:
    """Returns the call as JSON if it did not get through, for Spark to carry instead."""
    with contextlib.suppress(OwnerGone):
        if any(post(spec, "report_exit", **report) is not None for _ in range(3)):
            return ""
    return json.dumps({"node_id": spec.node_id, "attempt": spec.attempt, **report})


def own_address(spec: NodeSpec) -> str:
    """This host's address as the driver sees it. Raises OSError if the driver cannot be reached."""
    with socket.create_connection((spec.server_host, spec.server_port), _TIMEOUT) as connection:
        return str(connection.getsockname()[0])


def check_head(spec: NodeSpec) -> None:
    """Raises OwnerGone if the head is certainly gone."""
    try:
        socket.create_connection((spec.server_host, spec.gcs_port), 1).close()
    except ConnectionRefusedError as error:
        raise OwnerGone(str(error)) from None
    except OSError:
        pass
