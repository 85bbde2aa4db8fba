"""Whether a worker's processes count as computing, with real processes under Ray's titles."""

import subprocess

import pytest

from ray_on_spark.node import cpu_watch
from tests.support.waiting import wait_until


@pytest.mark.parametrize(("work", "is_busy"), [("read", False), ("while :; do :; done", True)])
def test_a_process_that_wants_a_core_is_busy_however_little_it_gets(work, is_busy, monkeypatch):
    monkeypatch.setattr(cpu_watch, "_BUSY_SHARE_OF_A_CORE", 99)  # as on a very crowded host
    command = ["ray::Trainer", "-c", f"echo; {work}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, executable="bash", **pipes) as worker:
        try:
            worker.stdout.readline()
            watch = cpu_watch.CpuWatch(0.05)
            wait_until(lambda: watch.measure_if_due() or watch.is_busy is is_busy, "it", timeout=10)
        finally:
            worker.kill()
