"""Serves a WSGI app from background threads of the user's process.

Two things in Cheroot, last seen in 11.1.2, would let one slow caller hold up the server. Its
timeout applies to each read and not to the whole request, and it makes the TLS handshake in its
only accepting thread. The socket and connection classes here avoid both.
"""

from __future__ import annotations

import logging
import socket
import ssl
import threading
import time
from concurrent.futures import Future
from typing import Any

from cheroot import wsgi
from cheroot.server import HTTPConnection

from ..wire import MAX_BODY_BYTES

REQUEST_SECONDS = 3.0
_THREADS = 16
_WAITING_CONNECTIONS = 1024
_MAX_HEADER_BYTES = 16 * 1024

_log = logging.getLogger("ray_on_spark.server")


class _DeadlineSocket(socket.socket):
    """All reads of one request share one deadline."""

    deadline = 0.0

    def recv_into(self, *args: Any, **kwargs: Any) -> int:
        remaining = self.deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError("timed out")
        self.settimeout(remaining)
        try:
            return super().recv_into(*args, **kwargs)
        finally:
            self.settimeout(REQUEST_SECONDS)


class _DeadlineTlsSocket(_DeadlineSocket, ssl.SSLSocket):
    pass


class _Connection(HTTPConnection):
    def __init__(self, server: Any, accepted: socket.socket, *args: Any) -> None:
        connection: socket.socket
        if server.tls:
            # The handshake is left to `communicate`, which runs in one of the serving threads.
            connection = server.tls.wrap_socket(
                accepted, server_side=True, do_handshake_on_connect=False
            )
        else:
            connection = _DeadlineSocket(fileno=accepted.detach())
        super().__init__(server, connection, *args)

    def communicate(self) -> bool:
        self.socket.deadline = time.monotonic() + REQUEST_SECONDS
        if self.server.tls:
            try:
                self.socket.do_handshake()
            except OSError:
                return False
        return bool(super().communicate())


class _Server(wsgi.Server):
    ConnectionClass = _Connection
    tls: ssl.SSLContext | None = None
    max_request_header_size = _MAX_HEADER_BYTES
    max_request_body_size = MAX_BODY_BYTES
    keep_alive_conn_limit = 0
    expiration_interval = 0.2  # also how soon stop() is noticed

    def error_log(self, msg: str = "", level: int = 0, traceback: bool = False) -> None:
        _log.debug(msg, exc_info=traceback)


class BackgroundServer:
    def __init__(
        self, app: Any, host: str, port: int = 0, tls: ssl.SSLContext | None = None
    ) -> None:
        self._server = _Server(
            (host, port),
            app,
            numthreads=_THREADS,
            max=_THREADS,
            request_queue_size=_WAITING_CONNECTIONS,
            accepted_queue_size=_WAITING_CONNECTIONS,
            accepted_queue_timeout=0,
            timeout=REQUEST_SECONDS,
            shutdown_timeout=1,
        )
        if tls:
            tls.sslsocket_class = _DeadlineTlsSocket
            self._server.tls = tls
        bound: Future[int] = Future()
        # Cheroot's threads inherit the daemon flag, without which they would block exit.
        self._thread = threading.Thread(
            target=self._serve, args=(bound,), name="ray-on-spark server", daemon=True
        )
        self._thread.start()
        self.port = bound.result()

    def close(self) -> None:
        self._server.stop()
        self._thread.join(REQUEST_SECONDS)

    def _serve(self, bound: Future[int]) -> None:
        try:
            self._server.prepare()
        except Exception as error:
            bound.set_exception(error)
            return
        bound.set_result(self._server.bind_addr[1])
        self._server.serve()
