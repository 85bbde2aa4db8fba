"""A worker's calls to the job server, which runs in the driver.

A refused connection means that the driver is gone, so the worker must end. A timeout only means
that the driver is busy. The calls use `http.client`, which ignores any HTTP proxy settings.
"""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from . import host, ports
from .processes import readable
from .spec import NodeSpec, family_of

if TYPE_CHECKING:  # a supervisor calls only as it ends, and is smaller without these
    import http.client
    import ssl

_TIMEOUT = 4.0
_RETRY_SECONDS = 1.0


class DriverGone(Exception):
    """The job server or the Ray head is no longer listening."""


class Client:
    """Checks in for one worker, and receives the job server's wake-ups.

    A wake-up is a UDP datagram that means "check in now". It makes this object readable.
    """

    def __init__(self, spec: NodeSpec, wakeup: socket.socket, was_ever_woken: bool = False) -> None:
        self.was_ever_woken = was_ever_woken  # a firewall may drop the datagrams
        self._spec = spec
        self._wakeup = wakeup
        wakeup.setblocking(False)

    @classmethod
    @contextlib.contextmanager
    def listening(cls, spec: NodeSpec) -> Iterator[Client]:
        """Opens a new socket for wake-ups."""
        family = family_of(spec.ip)
        with socket.socket(family, socket.SOCK_DGRAM) as wakeup:
            ports.bind(wakeup, spec.ip, ports.share(spec.port_range, "wake-ups"))
            yield cls(spec, wakeup)

    def fileno(self) -> int:
        return self._wakeup.fileno()

    def wait_for_permission(self) -> bool:
        """Checks in until the job server decides whether this task is the one to run the node."""
        while (reply := self.check_in(epoch=self._spec.epoch))["action"] == "wait":
            readable(reply["interval"], self)
        return bool(reply["action"] == "run")

    def check_in(self, **state: Any) -> dict[str, Any]:
        """Sends the worker's state. Returns the server's instruction, or "wait" if it is silent."""
        # Bounded, so that a stream of datagrams cannot keep it in this loop.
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
            **state,
        )
        if reply is None:
            time.sleep(_RETRY_SECONDS)
        return reply or {"action": "wait", "interval": 0}


def post(spec: NodeSpec, route: str, **body: Any) -> dict[str, Any] | None:
    """Returns None if the server is busy or unreachable. Raises DriverGone if it is gone."""
    import http.client
    import ssl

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
            raise DriverGone("another server has its port")
        return dict(json.load(response)) if response.status == 200 else None
    except (ConnectionRefusedError, ssl.SSLCertVerificationError) as error:
        raise DriverGone(str(error)) from None
    except (OSError, http.client.HTTPException, ValueError):
        if body.get("ray_node_id"):  # until the worker has joined, the head may not be listening
            # A forked child of a dead driver keeps the server's port open, so calls only time out.
            check_head(spec)
        return None
    finally:
        connection.close()


def _connection_to_server(spec: NodeSpec) -> http.client.HTTPConnection:
    import http.client

    address = spec.server_host, spec.server_port
    if not spec.server_authority:
        return http.client.HTTPConnection(*address, timeout=_TIMEOUT)
    context = _tls_context(spec.server_authority)
    return http.client.HTTPSConnection(*address, timeout=_TIMEOUT, context=context)


@functools.lru_cache(maxsize=1)
def _tls_context(authority: str) -> ssl.SSLContext:
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    return context


def report_exit(spec: NodeSpec, report: dict[str, Any]) -> str:
    """Sends a worker's exit report, and returns "".

    If the server cannot be reached, returns the report as JSON, to be the Spark task's result.
    """
    with contextlib.suppress(DriverGone):
        if any(post(spec, "report_exit", **report) is not None for _ in range(3)):
            return ""
    return json.dumps({"node_id": spec.node_id, "attempt": spec.attempt, **report})


def own_address(spec: NodeSpec) -> str:
    """This host's address as the driver sees it. Raises OSError if the driver cannot be reached."""
    with socket.create_connection((spec.server_host, spec.server_port), _TIMEOUT) as connection:
        return str(connection.getsockname()[0])


def check_head(spec: NodeSpec) -> None:
    """Raises DriverGone if the GCS refuses connections."""
    try:
        socket.create_connection((spec.server_host, spec.gcs_port), 1).close()
    except ConnectionRefusedError as error:
        raise DriverGone(str(error)) from None
    except OSError:
        pass
