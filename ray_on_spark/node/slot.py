"""The Spark task that holds a slot for a worker which is already there."""

from __future__ import annotations

import contextlib
import socket
from typing import Any

from . import processes


def hold(fields: dict[str, Any], path: str, tasks: int, task_facts: dict[str, Any]) -> str:
    """`path` is the keeper's socket. Returns a problem, as `task.run` does."""
    if fields["executor"] and (here := processes.executor()[1]) != tuple(fields["executor"]):
        return _own_up(fields | {"executor": here, "attempt": task_facts["id"]})
    with socket.socket(socket.AF_UNIX) as keeper:
        try:
            keeper.connect(path)
            keeper.sendall(f"{fields['turn']} {tasks}".encode())
        except OSError as error:
            return f"Its new Spark task cannot reach it at {path}: {error}."
        return wait_for_release(keeper) or ""


def wait_for_release(keeper: socket.socket) -> str | None:
    """None if the keeper died."""
    with contextlib.suppress(OSError), keeper.makefile(encoding="utf-8") as lines:
        if line := lines.readline():
            return line.strip()
    return None


def _own_up(fields: dict[str, Any]) -> str:
    """To being on another executor, and leave when told: it may be a speculative copy."""
    from . import checkin  # not before, since a hand-over waits for this task's imports
    from .spec import NodeSpec

    spec = NodeSpec(**fields)
    with contextlib.suppress(OSError, checkin.OwnerGone):
        spec.ip = checkin.own_address(spec)
        with checkin.Caller.listening(spec) as caller:
            caller.wait_for_turn()
    return ""
