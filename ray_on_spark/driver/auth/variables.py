"""The environment variables that `ray.init()` needs to connect to a cluster."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from ...node import tls
from ...node.folder import NodeFolder
from ...node.ray_compat.installation import release
from .. import ray_compat

_TOKEN_BY_DEFAULT_SINCE = (2, 61)

# The variables that `attach` has taken from another process's cluster, by its head's folder.
# There is at most one entry.
_adopted: dict[Path, contextlib.ExitStack] = {}


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets them in this process for a while."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if os.environ.get(name) != variables[name]:
                continue  # the user has changed it since
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def changes(variables: Mapping[str, str], env: Mapping[str, str]) -> dict[str, str]:
    """Those of `variables` that would make a difference to Ray in a process that has `env`."""
    mode = "token" if release() >= _TOKEN_BY_DEFAULT_SINCE else "disabled"
    now = {"RAY_AUTH_MODE": mode, tls.SWITCH: "0", **env}
    return {name: value for name, value in variables.items() if now.get(name) != value}


@contextlib.contextmanager
def applied(variables: Mapping[str, str]) -> Iterator[None]:
    """Like `environment`, but a Ray that is already imported also takes notice."""
    with contextlib.ExitStack() as stack:
        if changed := changes(variables, os.environ):
            stack.callback(ray_compat.reread_settings)
            stack.enter_context(environment(changed))
        # Even if none changes: the user may have set or unset one since Ray last read them.
        ray_compat.reread_settings()
        yield


def save(head: NodeFolder, variables: Mapping[str, str]) -> None:
    """Writes them for the user's other processes, as a file that a shell can source."""
    lines = (f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
    head.write(head.connection_variables, "".join(lines))


def adopt(head: NodeFolder) -> None:
    """Sets the variables of another process's cluster, in place of any adopted before."""
    drop_adopted()
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:  # if it closed
        words = shlex.split(head.connection_variables.read_text("utf-8"))
        variables = dict(it.split("=", 1) for it in words if it != "export")
        variables.pop("RAY_ADDRESS", None)  # the caller names the cluster
        if variables.get("RAY_AUTH_MODE") == "disabled":
            del variables["RAY_AUTH_MODE"]  # it would also open any Ray that this process starts
        # The TLS files go with their cluster, but the variables stay. Holding the files open lets
        # this process start a Ray of its own afterwards.
        for name in tls.FILES.keys() & variables.keys() if sys.platform == "linux" else ():
            held = stack.enter_context(open(variables[name], "rb"))
            variables[name] = f"/proc/{os.getpid()}/fd/{held.fileno()}"
        stack.enter_context(applied(variables))
        _adopted[head.path] = stack.pop_all()


def drop_adopted(head: NodeFolder | None = None) -> None:
    """Undoes `adopt`, for that cluster or for any."""
    for path in [it for it in _adopted if head is None or it == head.path]:
        _adopted.pop(path).close()
