"""Whether a worker's processes count as computing, with real processes under Ray's titles."""

import contextlib
import itertools
import subprocess

import pytest

from ray_on_spark.node import cpu_watch
from tests.support.waiting import wait_until

IDLE, BUSY = "read", "while :; do :; done"


@pytest.fixture(autouse=True)
def very_crowded_host(monkeypatch):
    monkeypatch.setattr(cpu_watch, "_BUSY_SHARE_OF_A_CORE", 99)


@contextlib.contextmanager
def watching(work):
    command = ["ray::Trainer", "-c", f"echo; {work}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, executable="bash", **pipes) as worker:
        try:
            worker.stdout.readline()
            yield cpu_watch.CpuWatch(0.05)
        finally:
            worker.kill()


@pytest.mark.parametrize(("work", "is_busy"), [(IDLE, False), (BUSY, True)])
def test_a_process_that_wants_a_core_is_busy_however_little_it_gets(work, is_busy):
    with watching(work) as watch:
        wait_until(lambda: watch.measure_if_due() or watch.is_busy is is_busy, "it", timeout=10)


def test_a_scan_that_misses_the_running_thread_does_not_make_a_worker_idle(monkeypatch):
    scan, misses = cpu_watch._wants_a_core, itertools.cycle([True, False])
    monkeypatch.setattr(cpu_watch, "_wants_a_core", lambda it: not next(misses) and scan(it))
    with watching(BUSY) as watch:
        wait_until(lambda: watch.measure_if_due() or watch.is_busy is not None, "it", timeout=10)
        assert watch.is_busy
