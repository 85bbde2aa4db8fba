"""What only a global cluster does: it locks the host, and outlives its script's last line."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from filelock import FileLock, Timeout

from ..console.progress import Progress
from ..errors import ConfigError
from ..node.ray_compat.files import current_cluster_file
from ..node.stable_links import withdraw_address
from .runtime import Runtime

# The same file as ray.util.spark locks, so that the two launchers exclude each other.
_GLOBAL_LOCK = "/tmp/ray_on_spark_global_cluster.lock"


@contextlib.contextmanager
def global_lock() -> Iterator[None]:
    lock = FileLock(_GLOBAL_LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except (Timeout, PermissionError):
        raise ConfigError(
            f"This host already has a global Ray cluster, which holds {_GLOBAL_LOCK}. "
            "Shut that one down first."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def advertised(address: str) -> Iterator[None]:
    """Lets a bare `ray.init()` in any of this user's processes find the cluster."""
    path = current_cluster_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(address)
    try:
        yield
    finally:
        withdraw_address(path, address)


def serve_after_the_script(runtime: Runtime) -> None:
    """Keeps this process alive after the script's last line, until the cluster closes.

    It starts a thread that is not a daemon, for which Python waits at its exit.
    """
    lifetime = runtime.lifetime
    script, released = threading.main_thread(), threading.Event()

    def keep_alive() -> None:
        while script.is_alive():
            if released.wait(0.2):
                return
        if _script_ended_in_an_error() or released.is_set():
            return
        if lifetime.why_closed is None:
            Progress(runtime.config.progress).say(
                f"Ray cluster {runtime.name} goes on serving. To end it, signal process "
                f"{os.getpid()} or run: ray-on-spark down {runtime.name}"
            )
        lifetime.closed.wait()
        if lifetime.failed:
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(1)  # nothing else can change the exit code of a script that has ended

    def release() -> None:
        released.set()
        if script.is_alive():
            thread.join(1)

    thread = threading.Thread(target=keep_alive, name="ray-on-spark keep-alive", daemon=False)
    thread.start()
    # After a failure the thread stays until the user calls `close`, so that a failure which the
    # script never noticed still gives exit code 1.
    lifetime.on_close(lambda: lifetime.on_acknowledged(release) if lifetime.failed else release())


def _script_ended_in_an_error() -> bool:
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
