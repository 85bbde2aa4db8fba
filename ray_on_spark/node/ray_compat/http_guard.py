"""The guard: it decides who may use an HTTP port that Ray itself leaves open.

`http_servers.py` installs it. It uses only the standard library, because it runs inside Ray's
services before they have set up their imports.
"""

from __future__ import annotations

import base64
import contextlib
import hmac
import ipaddress
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote

from ..spec import READ_KEY, TOKEN
from .installation import import_psutil

REFUSAL = (
    "Unauthorized. In a browser, open the whole link that cluster.dashboard_link gives, or sign in "
    "with Ray's token as the password. Elsewhere, send 'Authorization: Bearer <Ray's token>'.\n"
)
CHALLENGE = {"WWW-Authenticate": 'Basic realm="Ray"'}

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_TABLE_READS = 3  # a table that changes while it is read can miss a line
# These show a browser or a proxy on this host, which uses the owner's socket for someone else.
_RELAY_HEADERS = ("Origin", "Sec-Fetch-Site", "Forwarded", "X-Forwarded-For", "Via")

# Routes that take GET, and yet kill an actor or attach to any process of the host.
_UNSAFE_GETS = re.compile(r"/kill$|profile$|/traceback$")

_Endpoint = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


class HttpGuard:
    """Admits three kinds of caller.

    - One with Ray's token may do anything.
    - So may a program of the same user on the same host, unless it is a browser or a proxy.
    - One with the read key, which is part of the dashboard's link, may only read.
    """

    def __init__(self, token: str, read_key: str) -> None:
        self.token = token
        self.read_key = read_key

    @classmethod
    def of_this_node(cls) -> HttpGuard | None:
        key = os.environ.get(READ_KEY)
        return cls(os.environ[TOKEN], key) if key else None

    def without_key(self, path: str) -> str | None:
        """If the path begins with the read key, returns the rest of it."""
        first, slash, rest = path.removeprefix("/").partition("/")
        return slash + rest.lstrip("/") if _matches(first, self.read_key) else None

    def admits(self, method: str, path: str, headers: Any, ends: Any, has_key: bool) -> bool:
        """Whether to serve a request.

        `path` includes the query. `ends` are the addresses of the caller's socket and of ours.
        `has_key` says that the path began with the read key.
        """
        given = [str(headers.get(it, "")) for it in ("Authorization", "X-Ray-Authorization")]
        if any(_matches(it, f"Bearer {self.token}") for it in given):
            return True
        # Only for reading: a browser sends its saved password on another site's behalf too.
        if method in ("GET", "HEAD") and _matches(_password_in(given[0]), self.token):
            return True
        if (has_key or _matches(given[0], f"Bearer {self.read_key}")) and _only_reads(method, path):
            return True
        return not _is_relayed(headers) and all(ends) and is_own_user(*ends)

    def weakest_secret_for(self, method: str, path: str) -> str:
        return self.read_key if _only_reads(method, path) else self.token


def is_own_user(caller: tuple[Any, ...], server: tuple[Any, ...]) -> bool:
    """Whether the calling socket is on this host, and belongs to this process's user."""
    wanted = _endpoint(*caller[:2]), _endpoint(*server[:2])
    if not _SOCKET_TABLES[0].exists():
        return _is_held_by_own_process(wanted)
    users = (_user_of(wanted) for _ in range(_TABLE_READS))
    return next((it for it in users if it is not None), None) == os.geteuid()


def _user_of(wanted: tuple[_Endpoint, _Endpoint]) -> int | None:
    """The uid that owns the socket with these two endpoints, by Linux's socket tables."""
    port = f":{wanted[0][1]:04X}"
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            if port in line:
                _, own, peer, _, _, _, _, user, _, inode, *_ = line.split()
                # A socket that its program has closed has no inode, and is listed as root's.
                if inode != "0" and (_listed_endpoint(own), _listed_endpoint(peer)) == wanted:
                    return int(user)
    return None


def _is_held_by_own_process(wanted: tuple[_Endpoint, _Endpoint]) -> bool:
    """For macOS, which lists sockets only by process."""
    psutil = import_psutil()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective == os.geteuid():
                held = getattr(process, "net_connections", None) or process.connections
                if wanted in [
                    (_endpoint(*it.laddr), _endpoint(*it.raddr)) for it in held("tcp") if it.raddr
                ]:
                    return True
    return False


def _listed_endpoint(text: str) -> _Endpoint:
    """Linux writes an address as 32-bit numbers in hex, each in this machine's byte order."""
    digits, port = text.split(":")
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    return _endpoint(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _endpoint(host: str | bytes, port: int) -> _Endpoint:
    address = ipaddress.ip_address(host.partition("%")[0] if isinstance(host, str) else host)
    return getattr(address, "ipv4_mapped", None) or address, port


def _only_reads(method: str, path: str) -> bool:
    route, _, query = path.partition("?")
    if method == "POST":
        return route == "/get_runtime_envs_info"
    patterns = parse_qs(query).get("glob", [])
    leaves_the_logs = any(".." in it or it.startswith("/") for it in patterns)
    return (
        method in ("GET", "HEAD")
        and not leaves_the_logs
        and not _UNSAFE_GETS.search(unquote(route))
    )


def _is_relayed(headers: Mapping[str, str]) -> bool:
    is_browser = str(headers.get("User-Agent")).startswith("Mozilla")
    return is_browser or any(it in headers for it in _RELAY_HEADERS)


def _password_in(authorization: str) -> str:
    with contextlib.suppress(ValueError):
        if authorization.startswith("Basic "):
            return base64.b64decode(authorization[6:]).decode().partition(":")[2]
    return ""


def _matches(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())
