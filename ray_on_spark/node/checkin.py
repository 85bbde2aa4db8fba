"""A node's calls to the job server. Standard library only, and never through a proxy."""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import socket
import ssl
import time
from collections.abc import Iterator
from typing import Any

from . import host, ports
from .processes import readable
from .spec import NodeSpec, family_of

_TIMEOUT = 4.0
_RETRY_SECONDS = 1.0


class OwnerGone(Exception):
    """Nothing of this cluster is listening any more."""


class Caller:
    """Checks in for a node. The server wakes it with a datagram, which makes it readable."""

    def __init__(self, spec: NodeSpec, wakeup: socket.socket, was_ever_woken: bool = False) -> None:
        self.was_ever_woken = was_ever_woken  # a firewall may drop the datagrams
        self._spec = spec
        self._wakeup = wakeup
        wakeup.setblocking(False)

    @classmethod
    @contextlib.contextmanager
    def listening(cls, spec: NodeSpec) -> Iterator[Caller]:
        family = family_of(spec.ip)
        with socket.socket(family, socket.SOCK_DGRAM) as wakeup:
            ports.bind(wakeup, spec.ip, ports.share(spec.port_range, "wake-ups"))
            yield cls(spec, wakeup)

    def fileno(self) -> int:
        return self._wakeup.fileno()

    def wait_for_turn(self) -> bool:
        """Whether this task is to run the node."""
        while (reply := self.check_in(epoch=self._spec.turn))["action"] == "wait":
            readable(reply["interval"], self)
        return bool(reply["action"] == "run")

    def check_in(self, **news: Any) -> dict[str, Any]:
        # Bounded, so that a stream of datagrams cannot keep the caller here.
        with contextlib.suppress(BlockingIOError):
            for _ in range(100):
                self._wakeup.recv(1)
                self.was_ever_woken = True
        reply = post(
            self._spec,
            "check_in",
            host=socket.gethostname(),
            host_cores=host.usable_cores(),
            wakeup_port=self._wakeup.getsockname()[1],
            executor=self._spec.executor,
            **news,
        )
        if reply is None:
            time.sleep(_RETRY_SECONDS)
        return reply or {"action": "wait", "interval": 0}


def post(spec: NodeSpec, route: str, **body: Any) -> dict[str, Any] | None:
    """None when the server is busy or out of reach, which is no reason to leave."""
    connection = _connection_to_server(spec)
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
    except (ConnectionRefusedError, ssl.SSLCertVerificationError) as error:
        raise OwnerGone(str(error)) from None
    except (OSError, http.client.HTTPException, ValueError):
        if body.get("ray_node_id"):  # before that, the head may not be listening yet
            # A forked child of a dead driver keeps the server's port open, so calls only time out.
            check_head(spec)
        return None
    finally:
        connection.close()


def _connection_to_server(spec: NodeSpec) -> http.client.HTTPConnection:
    address = spec.server_host, spec.server_port
    if not spec.server_authority:
        return http.client.HTTPConnection(*address, timeout=_TIMEOUT)
    context = _trusting(spec.server_authority)
    return http.client.HTTPSConnection(*address, timeout=_TIMEOUT, context=context)


@functools.lru_cache(maxsize=1)
def _trusting(authority: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    return context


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
