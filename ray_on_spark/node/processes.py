"""Watches, finds and kills the processes of one node, without touching any others."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import itertools
import os
import selectors
import sys
import termios
import time
from pathlib import Path
from typing import Any

from .ray_compat.installation import import_psutil

# Every process of a node inherits this variable. It identifies them even after their parents die.
MARKER = "RAY_ON_SPARK_NODE_FOLDER"
_PR_SET_CHILD_SUBREAPER = 36


def readable(timeout: float | None, *files: Any) -> list[Any]:
    """Waits until some of `files` are readable, and returns those."""
    # select() fails on descriptors above 1023, which a driver with many nodes has.
    with selectors.PollSelector() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]


def describe_exit(code: int | None) -> str:
    """Completes a sentence such as "Its raylet ..."."""
    if code is None:
        return "died"
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


def leave_group_and_terminal() -> None:
    """Shields this process from Ctrl-C and Spark's SIGHUP, which go to a whole process group.

    It does not start a new session. Linux schedules each session as one group, which makes Ray
    slower by about a seventh.
    """
    os.setpgid(0, 0)
    # Otherwise one prompt on the terminal, by pip or ssh, would stop the whole node.
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant that loses its own, in any session."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> dict[int, int]:
    """Reaps the children that have ended, and returns their exit codes by pid."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            codes[child[0]] = os.waitstatus_to_exitcode(child[1])
    return codes


def is_running(pid: int) -> bool:
    psutil = import_psutil()
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def unreaped_exit_code(pid: int) -> int | None:
    """The exit code of another process's dead child. Only Linux shows it."""
    with contextlib.suppress(OSError, ValueError):
        return os.waitstatus_to_exitcode(int(Path(f"/proc/{pid}/stat").read_text().split()[-1]))
    return None


def executor() -> tuple[int | None, tuple[str, str] | None]:
    """The pid of the JVM that runs this Spark task, and that executor's host and id in Spark."""
    parents = import_psutil().Process().parents()
    if (jvm := next((it for it in parents if it.name() == "java"), None)) is None:
        return None, None
    arguments = jvm.cmdline()
    options = dict(itertools.pairwise(arguments))
    if "--executor-id" in options and "--hostname" in options:
        host = options["--hostname"]
        # Kubernetes passes a pod's IPv6 address bare, and Spark puts it in brackets.
        is_bare = ":" in host and not host.startswith("[")
        return jvm.pid, (f"[{host}]" if is_bare else host, options["--executor-id"])
    return jvm.pid, None


def idle_cores(seconds: float) -> float:
    """Waits `seconds`, and returns how many of the host's cores were idle on average."""
    return float(sum(1 - it / 100 for it in import_psutil().cpu_percent(seconds, percpu=True)))


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory, on this host or in any container."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def kill_descendants() -> None:
    psutil = import_psutil()
    deadline = time.monotonic() + 10
    while (found := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        _kill(found)
        reap()


def kill_marked(folder: str) -> None:
    """Kills the processes whose MARKER is `folder`, for a node whose supervisor is gone."""
    psutil = import_psutil()
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if pid != os.getpid() and process.environ().get(MARKER) == folder:
                    found += [process, *process.children(recursive=True)]
        if not found:
            return
        _kill(found)


def _kill(found: list) -> None:
    for process in found:
        with contextlib.suppress(import_psutil().Error):
            process.kill()
    time.sleep(0.01)
