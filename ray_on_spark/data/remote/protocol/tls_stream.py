"""TLS over a socket that one thread reads while another writes, which `ssl.SSLSocket` forbids."""

import contextlib
import io
import socket
import ssl
import tempfile
import threading
from typing import Any

_CHUNK_BYTES = 256 << 10


class TlsStream(io.RawIOBase):
    """Both sides have the same `pem`: a key, its certificate, and the authority's certificate."""

    def __init__(self, connection: socket.socket, pem: str, *, calling: bool) -> None:
        self._socket = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        context = _context(pem, calling)
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=not calling)
        self._lock = threading.Lock()  # never held while the socket is waited for
        self._writing = threading.Lock()  # records must leave in the order that they were made
        while not self._shake_hands():
            self._socket.sendall(self._outgoing.read())
            self._receive()
        self._socket.sendall(self._outgoing.read())

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Does nothing, since the buffer around this stream closes it after each table."""

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        with self._writing:
            while left:
                with self._lock:
                    left = left[self._tls.write(left[:_CHUNK_BYTES]) :]
                    records = self._outgoing.read()
                self._socket.sendall(records)
        return len(whole)

    def readinto(self, space: Any) -> int:
        while True:
            with self._lock, contextlib.suppress(ssl.SSLWantReadError):
                count: Any = self._tls.read(min(len(space), _CHUNK_BYTES), space)
                return int(count)
            self._receive()

    def _shake_hands(self) -> bool:
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def _receive(self) -> None:
        if not (records := self._socket.recv(_CHUNK_BYTES)):
            raise ConnectionError("the peer closed the connection")
        with self._lock:
            self._incoming.write(records)


def _context(pem: str, calling: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT if calling else ssl.PROTOCOL_TLS_SERVER)
    context.check_hostname = False  # the authority is this cluster's own
    context.verify_mode = ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    if not calling:
        context.num_tickets = 0  # unread, they would make a close look like a reset
    with tempfile.NamedTemporaryFile("w") as file:  # `ssl` reads a key only from a file
        file.write(pem)
        file.flush()
        context.load_cert_chain(file.name)
        context.load_verify_locations(file.name)
    return context
