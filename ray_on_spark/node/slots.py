"""Both ends of the local socket between a worker's node agent and its slot tasks.

A slot task is a Spark task that does nothing but occupy a slot, so that Spark leaves those cores
to the worker. An epoch numbers a worker's Spark jobs: the job server begins a new one whenever
the worker gives up its slots, and the tasks of earlier epochs must then end.

A task connects to the node agent and sends "<epoch> <number of tasks in its job>". It then waits
for one line, which it returns to Spark. If either side dies, the other sees the socket close.

A parked worker cannot resume until its new tasks have imported this module, so it imports little.
"""

from __future__ import annotations

import contextlib
import socket
from pathlib import Path
from typing import Any

from . import processes

_BACKLOG = 1024


def hold(fields: dict[str, Any], path: str, tasks: int, task_facts: dict[str, Any]) -> str:
    """The Spark task that holds a slot for a worker that is already running.

    `fields` are those of the worker's `NodeSpec`, and `path` is its node agent's socket. Like
    `task.run`, it returns a problem that the job server does not know of, or else "".
    """
    if fields["executor"] and (here := processes.executor()[1]) != tuple(fields["executor"]):
        return _report_wrong_executor(fields | {"executor": here, "attempt": task_facts["id"]})
    with socket.socket(socket.AF_UNIX) as agent:
        try:
            agent.connect(path)
            agent.sendall(f"{fields['epoch']} {tasks}".encode())
        except OSError as error:
            return f"Its new Spark task cannot reach it at {path}: {error}."
        return wait_for_release(agent) or ""


def wait_for_release(agent: socket.socket) -> str | None:
    """Returns the line that the node agent sends, or None if the node agent died."""
    with contextlib.suppress(OSError), agent.makefile(encoding="utf-8") as lines:
        if line := lines.readline():
            return line.strip()
    return None


def _report_wrong_executor(fields: dict[str, Any]) -> str:
    """Tells the job server that Spark ran this task on another executor than the worker's.

    The task ends only when the server says so. It may be a speculative copy, and Spark would kill
    the original as soon as the copy had finished.
    """
    from . import checkin
    from .spec import NodeSpec

    spec = NodeSpec(**fields)
    with contextlib.suppress(OSError, checkin.DriverGone):
        spec.ip = checkin.own_address(spec)
        with checkin.Client.listening(spec) as client:
            client.wait_for_permission()
    return ""


class SlotTasks:
    """The node agent's connections to the slot tasks of the current epoch.

    It starts with the connection to the worker's first task, which started the node agent.
    """

    def __init__(self, path: Path, first: socket.socket, epoch: int) -> None:
        self.epoch = epoch
        self.has_lost_one = False  # a task of this epoch has died
        self._needed = 1
        self._holding = [first]
        self._unidentified: list[socket.socket] = []  # connected, but have not sent their epoch
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        path.chmod(0o600)
        self._listener.listen(_BACKLOG)

    @property
    def are_all_here(self) -> bool:
        return len(self._holding) >= self._needed and not self.has_lost_one

    def sockets(self) -> list[socket.socket]:
        """`poll` has something to do when one of these is readable."""
        return [self._listener, *self._unidentified, *self._holding]

    def poll(self) -> None:
        """Accepts new tasks and notices dead ones, without waiting."""
        while ready := processes.readable(0, *self.sockets()):
            if (connection := ready[0]) is self._listener:
                self._unidentified.append(connection.accept()[0])
            elif connection in self._unidentified:
                self._unidentified.remove(connection)
                self._admit(connection)
            else:  # a task sends only one message, so this is the end of its connection
                self._holding.remove(connection)
                self.has_lost_one = True
                connection.close()

    def begin_epoch(self, epoch: int) -> None:
        """If `epoch` is new, ends the current tasks, which returns their slots to Spark."""
        if epoch > self.epoch:
            self.release("")
            self.epoch, self.has_lost_one = epoch, False

    def release(self, result: str) -> None:
        """Ends the current tasks. Each returns `result` to Spark."""
        while self._holding:
            _release(self._holding.pop(), result)

    def _admit(self, task: socket.socket) -> None:
        try:
            epoch, needed = map(int, task.recv(64).split())
        except (OSError, ValueError):
            epoch, needed = -1, 0
        self.begin_epoch(epoch)
        if epoch == self.epoch:
            self._holding.append(task)
            self._needed = needed
        else:
            _release(task, "")


def _release(task: socket.socket, result: str) -> None:
    with contextlib.suppress(OSError), task:
        task.sendall(result.encode() + b"\n")
