"""Measures whether a worker's tasks and actors are computing.

Ray knows only which CPUs are reserved. An actor between two calls keeps its reservation, and a
trainer computes in a thread of its own while Ray sees no call. So the CPU time has to decide.
"""

from __future__ import annotations

import contextlib
import time
from typing import Any

from .ray_compat.installation import import_psutil

# An idle Python worker takes about 1% of a core.
_BUSY_SHARE_OF_A_CORE = 0.12
_SECONDS_BETWEEN_LISTINGS = 1.0
# A scan reads one thread after another. If Python's interpreter lock changes hands meanwhile, each
# thread may be seen asleep. On a very crowded host, about one scan in a hundred misses in this way.
_SCANS_BEFORE_IDLE = 3


class CpuWatch:
    """Watches the Python workers below this process, and whatever they have started."""

    def __init__(self, window: float) -> None:
        self.window = window
        self.is_busy: bool | None = None  # None until the first window has passed
        self._processes: list[Any] = []
        self._listed_at = float("-inf")
        self._seconds, self._measured_at = self._cpu_seconds(), time.monotonic()

    def seconds_until_due(self) -> float:
        return max(0.0, self._measured_at + self.window - time.monotonic())

    def measure_if_due(self) -> None:
        if self.seconds_until_due():
            return
        before, since = self._seconds, self._measured_at
        self._seconds, self._measured_at = self._cpu_seconds(), time.monotonic()
        # A process that has only just appeared has spent all of its time since the last listing.
        most = max((it - before.get(pid, 0.0) for pid, it in self._seconds.items()), default=0.0)
        has_computed = most >= _BUSY_SHARE_OF_A_CORE * (self._measured_at - since)
        # On a crowded host a busy process gets little time. Reading every thread's state is costly,
        # so it is done only before a worker is newly called idle.
        may_be_waiting = not has_computed and self.is_busy is not False
        scans = (_wants_a_core(it) for _ in range(_SCANS_BEFORE_IDLE) for it in self._processes)
        self.is_busy = has_computed or (may_be_waiting and any(scans))

    def _cpu_seconds(self) -> dict[int, float]:
        psutil, seconds = import_psutil(), {}
        if time.monotonic() - self._listed_at >= _SECONDS_BETWEEN_LISTINGS:
            self._processes, self._listed_at = _workers_and_their_children(), time.monotonic()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                seconds[process.pid] = sum(process.cpu_times()[:4])  # with its ended children's
        return seconds


def _workers_and_their_children() -> list[Any]:
    psutil = import_psutil()
    found: dict[int, Any] = {}
    for process in psutil.Process().children(recursive=True):  # a parent comes before its children
        with contextlib.suppress(psutil.Error):
            if process.ppid() in found or _is_worker("".join(process.cmdline()[:1])):
                found[process.pid] = process
    return list(found.values())


def _wants_a_core(process: Any) -> bool:
    psutil = import_psutil()
    with contextlib.suppress(psutil.Error):
        # Only Linux shows each thread as a process.
        ids = [it.id for it in process.threads()] if psutil.LINUX else [process.pid]
        for thread_id in ids:
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(thread_id).status() == psutil.STATUS_RUNNING:
                    return True
    return False


def _is_worker(title: str) -> bool:
    """Ray gives its workers titles such as "ray::Trainer.run". Its agents have such titles too."""
    return title.startswith("ray::") and title not in (
        "ray::DashboardAgent",
        "ray::RuntimeEnvAgent",
    )
