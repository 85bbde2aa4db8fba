"""Keeps a script's process alive for its global cluster after the script's last line."""

from __future__ import annotations

import atexit
import os
import sys
import threading

from ..console.progress import Progress
from .runtime import Runtime


def serve_after_the_script(runtime: Runtime) -> None:
    """Python waits at its exit for a thread that is no daemon."""
    lifetime = runtime.lifetime
    script, released = threading.main_thread(), threading.Event()

    def keep() -> None:
        while script.is_alive():
            if released.wait(0.2):
                return
        if _ended_in_an_error() or released.is_set():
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
            os._exit(1)  # the script's own exit code is settled already

    def release() -> None:
        released.set()
        if script.is_alive():
            keeper.join(1)

    keeper = threading.Thread(target=keep, name="ray-on-spark keeper", daemon=False)
    keeper.start()
    # A failure that the script never noticed still decides its exit code.
    lifetime.on_close(lambda: lifetime.on_acknowledged(release) if lifetime.failed else release())


def _ended_in_an_error() -> bool:
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
