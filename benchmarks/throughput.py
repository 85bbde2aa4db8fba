"""Tasks and object transfer on each contender's cluster, and the CPU that goes to anything else.

python -m benchmarks.throughput [--runs 9] [--only NAME ...]
"""

import argparse
import contextlib
import os
from collections import defaultdict, deque

import numpy as np
import psutil
import ray

from benchmarks.contenders import CONTENDERS
from benchmarks.trials import (
    Figures,
    Results,
    close,
    connect,
    on,
    own_processes,
    record,
    report,
    report_ratios,
    shared_spark,
    timed,
    wall_and_cpu_seconds,
    warm_up,
    workers,
)

THOUSANDS = 10


def empty_tasks() -> Figures:
    """The rate is over all tasks, so that it includes whatever runs in the background."""
    nothing = ray.remote(lambda: None)

    def run(thousands: int) -> None:
        for _ in range(thousands):
            ray.get([nothing.remote() for _ in range(1000)])

    run(1)
    seconds, cpu_seconds = wall_and_cpu_seconds(lambda: run(THOUSANDS))
    yield "Empty tasks per second", 1000 * THOUSANDS / seconds
    yield "CPU time for an empty task (µs)", 1000 * cpu_seconds / THOUSANDS


def megabytes_per_second() -> float:
    source, target = workers()
    make, read = on(source, lambda: np.ones(100 * 10**6, np.uint8)), on(target, lambda it: len(it))

    def transfer() -> float:
        made = make.remote()
        ray.wait([made], fetch_local=False)
        return timed(lambda: ray.get(read.remote(made)))

    return 100 / min(transfer() for _ in range(30))


def cpu_seconds() -> tuple[float, float]:
    """Of the processes that do the work (this one, raylets and task workers), and of all others."""
    working = others = 0.0
    for process in (psutil.Process(), *own_processes()):
        with contextlib.suppress(psutil.Error):
            seconds, title = sum(process.cpu_times()[:2]), " ".join(process.cmdline())
            runs_tasks = title.startswith("ray::") and "Agent" not in title
            if process.pid == os.getpid() or process.name() == "raylet" or runs_tasks:
                working += seconds
            else:
                others += seconds
    return working, others


def trial(name: str) -> Figures:
    try:
        connect(CONTENDERS[name], 2, 2)
        warm_up()
        before = cpu_seconds()
        yield from empty_tasks()
        yield "Object transfer between nodes (MB/s)", megabytes_per_second()
        working, others = np.subtract(cpu_seconds(), before)
        yield "CPU time spent beside the work (%)", 100 * others / (working + others)
    finally:
        close(CONTENDERS[name], 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    results: Results = defaultdict(lambda: defaultdict(list))
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    options = parser.parse_args()
    order = deque(options.only)
    with shared_spark():
        for _ in range(options.runs):
            for name in order:
                record(results, name, trial(name))
            order.rotate()
    report(results, options.only)
    report_ratios(results, options.only)


if __name__ == "__main__":
    main()
