"""Start-up, recovery, close and memory of each contender, interleaved.

python -m benchmarks.launchers [--runs 3] [--workers 0 2 4 8] [--only NAME ...] [--chart FILE]
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from typing import Any

import numpy as np
import ray
import requests

import ray_on_spark
from benchmarks.contenders import CONTENDERS
from benchmarks.trials import (
    SLOTS,
    Figures,
    Results,
    close,
    connect,
    idle_percent,
    let_settle,
    on,
    own_processes,
    own_ray_processes,
    python_and_ray_megabytes,
    record,
    report,
    report_ratios,
    shared_spark,
    timed,
    timed_with_cpu,
    warm_up,
    workers,
)
from tests.support.processes import alive, kill_together
from tests.support.waiting import wait_until

SECONDS_TO_CLOSE = 10
DEMANDS = 3
FIRST_RESULT = "Call to first result, {} workers"
MEMORY = "Memory of all but the JVMs, {} workers (MB PSS)"


def one_task() -> None:
    ray.get(ray.remote(lambda: 1).remote(), timeout=300)


def answers(dashboard: str) -> bool:
    try:
        return requests.get(f"http://{dashboard.removeprefix('http://')}/", timeout=60).ok
    except requests.ConnectionError:
        return False


def from_zero(contender: Any) -> Figures:
    ready = timed(lambda: connect(contender, 0, 2))
    yield "Ready with a minimum of zero (s)", ready
    yield f"{FIRST_RESULT.format(0)} (s)", ready + timed(one_task)
    for _ in range(DEMANDS):
        wait_until(lambda: not workers(), "the worker to go")
        warm_up()
        time.sleep(random.random())  # or the task would always meet the same moment of a tick
        yield from timed_with_cpu("Demand to first result from zero workers", one_task)


def fixed_size(contender: Any, count: int) -> Figures:
    began, contexts = time.monotonic(), []

    def first_result() -> None:
        contexts.append(connect(contender, count, count))
        one_task()

    yield from timed_with_cpu(FIRST_RESULT.format(count), first_result)
    wait_until(lambda: answers(contexts[0].dashboard_url), "the dashboard", timeout=120)
    yield f"Until the dashboard answers too, {count} workers (s)", time.monotonic() - began
    yield f"Nodes launched beyond the {count}", len(ray.nodes()) - 1 - count
    if cluster := ray_on_spark.active_cluster():
        assert not cluster.status().ended_nodes, "a node was launched twice"
    if count not in (2, SLOTS):
        return
    warm_up()
    yield MEMORY.format(count), python_and_ray_megabytes()
    if count == 2 and contender is not CONTENDERS["ray start"]:
        yield "A killed raylet replaced (s)", replacement()
    elif count == SLOTS and cluster:
        yield f"The driver's Python, idle with {count} workers (% of a core)", idle_percent()


def replacement() -> float:
    before = {node["NodeID"] for node in workers()}
    victim = workers()[0]["NodeID"]
    (raylet,) = alive(own_ray_processes(), lambda it: f"--node_id={victim}" in it.cmdline())

    def replace() -> None:
        raylet.kill()
        (new,) = wait_until(lambda: [it for it in workers() if it["NodeID"] not in before], "it")
        ray.get(on(new, lambda: 1).remote())

    return timed(replace)


def end_sparks_python_workers() -> None:
    """They keep what earlier trials imported, which would count as this contender's memory."""
    daemons = alive(own_processes(), lambda it: it.parent().name() == "java")
    daemons = alive(daemons, lambda it: "pyspark.daemon" in it.cmdline())
    kill_together([child for it in daemons for child in it.children()])


def trial(spark: Any, name: str, count: int) -> Figures:
    contender, times_close = CONTENDERS[name], count == SLOTS and name != "ray start"
    end_sparks_python_workers()
    spark.sparkContext.parallelize([0.5] * SLOTS, SLOTS).foreach(time.sleep)  # warm executors
    let_settle()
    try:
        yield from fixed_size(contender, count) if count else from_zero(contender)
    finally:
        seconds = close(contender, SECONDS_TO_CLOSE if times_close else 0)
    if times_close:
        yield f"Close until nothing is left, {count} workers (s)", seconds


def draw(results: Results, counts: list[int], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for place, (name, colour) in enumerate(zip(CONTENDERS, ("C0", "C1", "0.6"), strict=True)):
        medians = [
            statistics.median(results[f"{FIRST_RESULT.format(it)} (s)"][name]) for it in counts
        ]
        bars = axes.barh(
            np.arange(len(counts)) + place / 3.5, medians, 0.26, label=name, color=colour
        )
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(np.arange(len(counts)) + 1 / 3.5, [f"{it} workers" for it in counts])
    axes.set_xlabel("Seconds from the call to the first task result")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 2, 4, SLOTS])
    parser.add_argument("--only", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    parser.add_argument("--chart")
    options = parser.parse_args()
    results: Results = defaultdict(lambda: defaultdict(list))
    with shared_spark() as spark:
        for _ in range(options.runs):
            for count in options.workers:
                for name in (it for it in options.only if count or it != "ray start"):
                    record(results, name, trial(spark, name, count))
    for name in options.only:
        few, many = (results[MEMORY.format(it)][name] for it in (2, SLOTS))
        added = [(b - a) / (SLOTS - 2) for a, b in zip(few, many, strict=False)]
        results["Memory for each added worker (MB PSS)"][name] = added
    report(results, options.only)
    report_ratios(results, options.only)
    if options.chart:
        draw(results, [it for it in options.workers if it], options.chart)


if __name__ == "__main__":
    main()
