"""A port that accepts channels. A caller costs no thread until it proves that it has the key."""

import contextlib
import errno
import hmac
import os
import random
import selectors
import socket
import threading
import time
from collections.abc import Callable

from ray_on_spark.data.remote.protocol.channel import (
    HANDSHAKE_SECONDS,
    PROOF_BYTES,
    Access,
    Channel,
    close_socket,
    proofs,
)
from ray_on_spark.data.remote.protocol.messages import Address

MAX_UNAUTHENTICATED = 128
# When that many wait, the oldest is dropped after this long. A real caller needs one round trip.
_SECONDS_WHEN_FULL = 2.0
_POLL_SECONDS = 0.5
_BACKLOG = 1024


class Listener:
    """Until it is closed, runs `serve` in a thread for each caller that has the key."""

    def __init__(self, host: str, access: Access, serve: Callable[[Channel], None]) -> None:
        bound = host if is_local(host) else ""  # behind a port mapping, the address is not ours
        self._socket = _listen(bound, _family(host), access["ports"])
        self._socket.setblocking(False)
        self.address: Address = host, self._socket.getsockname()[1]
        self._access = access
        self._serve = serve
        self._unauthenticated: list[_Caller] = []  # oldest first
        _start(self._admit_callers)

    def close(self) -> None:
        close_socket(self._socket)

    def _admit_callers(self) -> None:
        while (own := self._socket.fileno()) >= 0:
            self._drop_slow_callers()
            with selectors.PollSelector() as selector:
                if len(self._unauthenticated) < MAX_UNAUTHENTICATED:
                    selector.register(own, selectors.EVENT_READ)
                for caller in self._unauthenticated:
                    selector.register(caller.socket, selectors.EVENT_READ, caller)
                ready = selector.select(_POLL_SECONDS)
            for key, _ in ready:
                if key.data:
                    self._continue_handshake(key.data)
                else:
                    self._accept()
        for caller in self._unauthenticated:
            caller.socket.close()

    def _drop_slow_callers(self) -> None:
        while self._unauthenticated:
            is_full = len(self._unauthenticated) >= MAX_UNAUTHENTICATED
            timeout = _SECONDS_WHEN_FULL if is_full else HANDSHAKE_SECONDS
            if time.monotonic() - self._unauthenticated[0].came_at < timeout:
                return
            self._unauthenticated.pop(0).socket.close()

    def _accept(self) -> None:
        try:
            self._unauthenticated.append(_Caller(self._socket.accept()[0]))
        except OSError:  # closed, or for now out of file descriptors
            time.sleep(0.01)

    def _continue_handshake(self, caller: "_Caller") -> None:
        try:
            if not caller.has_proved(self._access["key"]):
                return
            _start(self._serve_caller, caller.socket)
        except (OSError, RuntimeError):  # the second: this process can start no thread just now
            caller.socket.close()
        self._unauthenticated.remove(caller)

    def _serve_caller(self, connection: socket.socket) -> None:
        # A broken connection is the caller's to report.
        with connection, contextlib.suppress(OSError):
            channel = Channel(connection)
            channel.open(self._access, calling=False)
            self._serve(channel)


class _Caller:
    """A connection that is not yet authenticated: the listener's side of the handshake.

    It never blocks, so one thread can handle all callers.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.came_at = time.monotonic()
        self._challenge = os.urandom(PROOF_BYTES)
        self._received = b""  # its challenge, and then its proof
        connection.setblocking(False)
        with contextlib.suppress(OSError):  # the next read fails too
            connection.send(self._challenge)

    def has_proved(self, key: bytes) -> bool:
        """Reads what has arrived. Raises if the caller has gone, or has the wrong key."""
        if not (part := self.socket.recv(PROOF_BYTES - len(self._received) % PROOF_BYTES)):
            raise ConnectionError("the peer closed the connection")
        self._received += part
        callers, listeners = proofs(key, self._received[:PROOF_BYTES], self._challenge)
        if len(self._received) == PROOF_BYTES:
            self.socket.send(listeners)
        if len(self._received) < 2 * PROOF_BYTES:
            return False
        if not hmac.compare_digest(self._received[PROOF_BYTES:], callers):
            raise PermissionError("the peer does not have this transfer's key")
        return True


def _listen(host: str, family: socket.AddressFamily, ports: range | None) -> socket.socket:
    if ports is None:
        return socket.create_server((host, 0), family=family, backlog=_BACKLOG)
    for port in random.SystemRandom().sample(ports, len(ports)):  # users seed the usual generator
        try:
            return socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise RuntimeError(
        f"Ports {ports[0]} to {ports[-1]}, which transfers use, are all taken on "
        f"{socket.gethostname()}. Widen port_range."
    )


def _start(target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, name="ray-on-spark data", daemon=True).start()


def is_local(host: str) -> bool:
    """Whether the address is this host's. It tries to bind it, since a host may have many names."""
    try:
        with socket.socket(_family(host)) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
