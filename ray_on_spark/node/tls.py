"""The files for Ray's mutual TLS in a node's folder, and the variables that name them."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping

from .folder import NodeFolder
from .ray_compat.installation import import_psutil

SWITCH = "RAY_USE_TLS"
AUTHORITY, CERTIFICATE, KEY = "RAY_TLS_CA_CERT", "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY"
FILES = {AUTHORITY: "ca.crt", CERTIFICATE: "node.crt", KEY: "node.key"}
_MOST_ADDRESSES = 64


def is_on(env: Mapping[str, str]) -> bool:
    """Reads the switch in the same way as Ray does."""
    return env.get(SWITCH, "").lower() in ("1", "true")


def variables(folder: NodeFolder) -> dict[str, str]:
    return {SWITCH: "1"} | {name: str(folder.tls / file) for name, file in FILES.items()}


def write(folder: NodeFolder, texts: Mapping[str, str]) -> None:
    """Writes the files. The keys of `texts` are the variables that name them."""
    folder.tls.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, text in texts.items():
        folder.write(folder.tls / FILES[name], text)


def link(folder: NodeFolder, paths: Mapping[str, str]) -> None:
    """Links to the user's own files, so that those can be renewed while the node runs."""
    folder.tls.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, path in paths.items():
        (folder.tls / FILES[name]).symlink_to(path)


def users_files_here(*sources: Mapping[str, str]) -> dict[str, str]:
    """The paths from the first source whose three files all exist on this host, if any."""
    for source in sources:
        if all(os.path.isfile(source.get(name, "")) for name in FILES):
            return {name: os.path.abspath(source[name]) for name in FILES}
    return {}


def own_names(ip: str) -> list[str]:
    """The names and addresses that this host's certificate must cover.

    It lists every interface, because Ray replaces a loopback address with another of the host's.
    """
    interfaces = import_psutil().net_if_addrs().values()
    addresses = [
        it.address
        for of_one in interfaces
        for it in of_one
        if it.family in (socket.AF_INET, socket.AF_INET6) and not it.address.startswith("fe80:")
    ]
    names = [ip, "127.0.0.1", "::1", "localhost", socket.gethostname(), *addresses]
    return list(dict.fromkeys(names))[:_MOST_ADDRESSES]
