"""Keeps a script's process alive for its global cluster after the script's last line."""

from __future__ import annotations

import atexit
import os
import sys
import threading

from .progress import Progress
from .runtime.runtime import Runtime


def serve_after_the_script(runtime: Runtime) -> None:
    """Python waits at its exit for a thread that is no daemon."""
    script, closing = threading.main_thread(), threading.Event()

    def keep() -> None:
        while script.is_alive():
            if closing.wait(0.2):
                return
        if _ended_in_an_error() or closing.is_set():
            return
        Progress(runtime.config.progress).say(
            f"Ray cluster {runtime.name} goes on serving. To end it, signal process {os.getpid()} "
            f"or run: ray-on-spark down {runtime.name}"
        )
        runtime.closed.wait()
        if runtime.failed:
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(1)  # the script's own exit code is settled already

    def release() -> None:
        closing.set()
        if script.is_alive():
            keeper.join(1)

    keeper = threading.Thread(target=keep, name="ray-on-spark keeper", daemon=False)
    keeper.start()
    runtime.on_close(release)


def _ended_in_an_error() -> bool:
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")
