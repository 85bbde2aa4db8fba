"""Preforked processes: copies of this one that wait to be given a command.

A copy runs a Python command without starting a new interpreter. It has this process's imports
already, and shares their memory. Copies are made in advance, because a fork is not safe once gRPC
has started its threads. This works on Linux only.
"""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, NoReturn

from .prefork_client import send

# Runs in a copy. It is given a function that returns once the copy has been given its command.
Preparation = Callable[[Callable[[], None]], None]

_parents_own: list[IO[bytes] | socket.socket] = []


def keep_from_copies(file: IO[bytes] | socket.socket) -> None:
    """Has every copy close it, so that the other end sees when this process has gone."""
    _parents_own.append(file)


class Preforked:
    """A child that waits for one command from this process. It then acts like a `Popen`.

    The child does not return from the constructor: it ends with its command's exception or
    `SystemExit`, as an interpreter does. The caller must let both through.
    """

    def __init__(self, prepare: Preparation) -> None:
        self._channel, theirs = socket.socketpair()
        keep_from_copies(self._channel)
        self.returncode: int | None = None
        with theirs:
            self.pid = _fork(prepare, lambda: theirs)

    def start(self, command: list[str], **options: Any) -> Any:
        """Takes `Popen`'s options. If the child cannot do what they ask, this calls `Popen`."""
        if all(options.get(it) is None for it in ("cwd", "stdin")):
            with contextlib.suppress(BrokenPipeError), open(os.devnull, "wb") as null:
                streams = options.get("stdout") or sys.stdout, options.get("stderr") or sys.stderr
                files = [(null if it == subprocess.DEVNULL else it).fileno() for it in streams]
                send(self._channel, command, dict(options.get("env") or os.environ), [0, *files])
                return self
        self.dismiss()
        return subprocess.Popen(command, **options)

    def dismiss(self) -> None:
        """Ends the child, unless it has been given a command."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int | None:
        return self._reap(0)

    def _reap(self, flags: int) -> int | None:
        with contextlib.suppress(ChildProcessError):  # another thread was first
            if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
                self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode


def prefork_listener(path: Path, prepare: Preparation) -> int:
    """Makes a child that waits for `prefork_client.py` to call at `path`. Returns its pid."""

    def accept() -> socket.socket:
        with listener:
            channel = listener.accept()[0]
        path.unlink(missing_ok=True)
        return channel

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        path.chmod(0o600)
        listener.listen()
        return _fork(prepare, accept)


def _fork(prepare: Preparation, connect: Callable[[], socket.socket]) -> int:
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    while _parents_own:
        _parents_own.pop().close()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # as Ray does for its services
    command: list[str] = []
    prepare(lambda: command.extend(_receive(connect())))
    _run(command)


def _receive(channel: socket.socket) -> list[str]:
    """Waits for the command, and takes on its files and its environment."""
    if not (files := socket.recv_fds(channel, 1, 4)[1]):
        os._exit(0)
    # It stays open to the very end. A client takes its closing for this process's exit.
    with open(channel.detach(), "rb", closefd=False) as rest:
        command, env = marshal.loads(rest.read())
    for standard, received in enumerate(files[:3]):
        os.dup2(received, standard)
        os.close(received)
    for pipe in files[3:]:
        _die_when_closed(pipe)
    if _python_path(env) != _python_path(os.environ):
        sys.path[:0] = _python_path(env)
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    tempfile.tempdir = None
    return list(command)


def _die_when_closed(pipe: int) -> None:
    """The kernel sends the signal, so an agent cannot take the raylet's leaving for a crash."""
    with contextlib.suppress(OSError):  # in a sandbox; the supervisor then kills it a moment later
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([pipe], [], [], 0)[0]:
        os._exit(1)


def _python_path(env: Mapping[str, str]) -> list[str]:
    return [it for it in env.get("PYTHONPATH", "").split(os.pathsep) if it]


def _run(command: list[str]) -> NoReturn:
    program, *arguments = command
    if arguments[:1] == ["-u"]:
        del arguments[0]
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    match arguments if program == sys.executable else None:
        case ["-c", code, *rest]:
            sys.argv, sys.path[:0] = ["-c", *rest], [""]
            exec(code, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv, sys.path[:0] = ["-m", *rest], [os.getcwd()]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if script.endswith(".py"):
            sys.argv, sys.path[:0] = arguments, [os.path.dirname(script)]
            runpy.run_path(script, run_name="__main__")
        case _:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execvp(program, command)
    sys.exit()
