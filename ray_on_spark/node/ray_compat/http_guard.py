"""Who may use an HTTP port of Ray's that Ray itself leaves open. Standard library only."""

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

from .installation import import_psutil

TOKEN = "RAY_AUTH_TOKEN"
READ_KEY = "RAY_ON_SPARK_READ_KEY"  # a node has it only where its ports need this guard
REFUSAL = (
    "Unauthorized. In a browser, open the whole link that cluster.dashboard_link gives, or sign in "
    "with Ray's token as the password. Elsewhere, send 'Authorization: Bearer <Ray's token>'.\n"
)
CHALLENGE = {"WWW-Authenticate": 'Basic realm="Ray"'}

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_LOOKS = 3  # a table that changes while it is read can miss a line
# A web page or a proxy on this host uses the owner's socket for someone else.
_FOR_SOMEONE_ELSE = ("Origin", "Sec-Fetch-Site", "Forwarded", "X-Forwarded-For", "Via")

# Routes that take GET, and yet kill an actor or attach to any process of the host.
_ACTS = re.compile(r"/kill$|profile$|/traceback$")

_End = tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]


class HttpGuard:
    """The token may do anything, and so may the owner's programs on this host.

    The read key, which is in the dashboard's link, may only look.
    """

    def __init__(self, token: str, read_key: str) -> None:
        self.token = token
        self.read_key = read_key

    @classmethod
    def of_this_node(cls) -> HttpGuard | None:
        key = os.environ.get(READ_KEY)
        return cls(os.environ[TOKEN], key) if key else None

    def without_key(self, path: str) -> str | None:
        """The rest of a path that begins with the read key."""
        first, slash, rest = path.removeprefix("/").partition("/")
        return slash + rest.lstrip("/") if _matches(first, self.read_key) else None

    def admits(self, method: str, path: str, headers: Any, ends: Any, has_key: bool) -> bool:
        """`path` has its query. `ends` are the addresses of the caller's socket and of ours."""
        given = [str(headers.get(it, "")) for it in ("Authorization", "X-Ray-Authorization")]
        if any(_matches(it, f"Bearer {self.token}") for it in given):
            return True
        # A browser also sends its saved password when another site's page makes it call.
        if method in ("GET", "HEAD") and _matches(_password_in(given[0]), self.token):
            return True
        if (has_key or _matches(given[0], f"Bearer {self.read_key}")) and _only_reads(method, path):
            return True
        return not _is_for_someone_else(headers) and all(ends) and is_own_user(*ends)

    def least_for(self, method: str, path: str) -> str:
        """The weakest secret that admits this call."""
        return self.read_key if _only_reads(method, path) else self.token


def is_own_user(caller: tuple[Any, ...], server: tuple[Any, ...]) -> bool:
    """Whether the calling socket is on this host, and belongs to this process's user."""
    wanted = _end(*caller[:2]), _end(*server[:2])
    if not _SOCKET_TABLES[0].exists():
        return _is_held_by_own_process(wanted)
    users = (_user_of(wanted) for _ in range(_LOOKS))
    return next((it for it in users if it is not None), None) == os.geteuid()


def _user_of(wanted: tuple[_End, _End]) -> int | None:
    port = f":{wanted[0][1]:04X}"
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            if port in line:
                _, own, peer, _, _, _, _, user, _, inode, *_ = line.split()
                # A socket that its program has closed has no inode, and is listed as root's.
                if inode != "0" and (_listed_end(own), _listed_end(peer)) == wanted:
                    return int(user)
    return None


def _is_held_by_own_process(wanted: tuple[_End, _End]) -> bool:
    """For macOS, which lists sockets only by process."""
    psutil = import_psutil()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.uids().effective == os.geteuid():
                held = getattr(process, "net_connections", None) or process.connections
                if wanted in [(_end(*it.laddr), _end(*it.raddr)) for it in held("tcp") if it.raddr]:
                    return True
    return False


def _listed_end(text: str) -> _End:
    """Linux writes an address as 32-bit numbers in hex, each in this machine's byte order."""
    digits, port = text.split(":")
    words = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
    return _end(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _end(host: str | bytes, port: int) -> _End:
    address = ipaddress.ip_address(host.partition("%")[0] if isinstance(host, str) else host)
    return getattr(address, "ipv4_mapped", None) or address, port


def _only_reads(method: str, path: str) -> bool:
    route, _, query = path.partition("?")
    if method == "POST":
        return route == "/get_runtime_envs_info"
    patterns = parse_qs(query).get("glob", [])
    leaves_the_logs = any(".." in it or it.startswith("/") for it in patterns)
    return method in ("GET", "HEAD") and not leaves_the_logs and not _ACTS.search(unquote(route))


def _is_for_someone_else(headers: Mapping[str, str]) -> bool:
    is_browser = str(headers.get("User-Agent")).startswith("Mozilla")
    return is_browser or any(it in headers for it in _FOR_SOMEONE_ELSE)


def _password_in(authorization: str) -> str:
    with contextlib.suppress(ValueError):
        if authorization.startswith("Basic "):
            return base64.b64decode(authorization[6:]).decode().partition(":")[2]
    return ""


def _matches(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode())
