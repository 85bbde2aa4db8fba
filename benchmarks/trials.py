"""What the comparisons of launchers share: one Spark, a trial's steps, and the table."""

import contextlib
import logging
import math
import os
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psutil
import ray
import scipy.stats
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import ray_on_spark
from ray_on_spark.node.processes import adopt_orphans
from tests.support.leaks import ray_processes
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

SLOTS = 8
SECONDS_IDLE = 20
Figures = Iterator[tuple[str, float]]
Results = dict[str, dict[str, list[float]]]  # by measure, then by contender


@contextlib.contextmanager
def shared_spark() -> Iterator[Any]:
    adopt_orphans()
    # The other two cannot start without a token, and look for `ray` on PATH.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with spark_session(f"local-cluster[2,{SLOTS // 2},1024]", executors=2) as spark:
        yield spark


def timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def wall_and_cpu_seconds(action: Callable[[], object]) -> tuple[float, float]:
    """CPU seconds are the whole machine's, so nothing else may run beside a benchmark."""

    def used() -> float:
        times = psutil.cpu_times()
        return times.user + times.nice + times.system + getattr(times, "softirq", 0)

    before = used()
    return timed(action), used() - before


def timed_with_cpu(measure: str, action: Callable[[], object]) -> Figures:
    seconds, cpu_seconds = wall_and_cpu_seconds(action)
    yield f"{measure} (s)", seconds
    yield f"{measure} (CPU s)", cpu_seconds


def workers() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def on(node: dict[str, Any], function: Callable[..., Any]) -> Any:
    here = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(scheduling_strategy=here)(function)


def own_processes() -> list[psutil.Process]:
    """This process adopts orphans, so whatever a trial started is among its descendants."""
    return psutil.Process().children(recursive=True)


def own_ray_processes() -> set[psutil.Process]:
    return set(own_processes()) & set(ray_processes())


def let_settle() -> None:
    wait_until(lambda: psutil.cpu_percent(1) < 35, "a quiet machine", timeout=90)


def idle_percent(settle: bool = True) -> float:
    ray.shutdown()
    if settle:
        let_settle()
    before = time.process_time()
    time.sleep(SECONDS_IDLE)
    return 100 * (time.process_time() - before) / SECONDS_IDLE


def bytes_of(processes: Iterable[psutil.Process]) -> int:
    """Their proportional set size (PSS), which divides a shared page among those that map it."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += 0 if process.name() == "java" else process.memory_full_info().pss
    return total


def python_and_ray_megabytes() -> float:
    return bytes_of(own_processes()) / 1e6


def connect(contender: Any, minimum: int, maximum: int) -> Any:
    """Returns what `ray.init` does."""
    address = contender.start(minimum, maximum)
    context = ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    wait_until(lambda: len(workers()) >= minimum, "the workers", timeout=300)
    return context


def warm_up() -> None:
    """Start a process for tasks on each worker, and let whatever is still starting finish."""
    ray.get([on(node, lambda: 1).remote() for node in workers()])
    if cluster := ray_on_spark.active_cluster():
        assert cluster.client_address
    let_settle()


def close(contender: Any, patience: float) -> float:
    """What is still there after `patience` seconds is killed, and the time reads as infinite."""
    ray.shutdown()
    began = time.monotonic()
    contender.stop()
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not own_ray_processes(), "its processes", patience)
        return time.monotonic() - began
    while left := own_ray_processes():
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
    return float("inf")


def record(results: Results, name: str, figures: Figures) -> None:
    for measure, value in figures:
        results[measure][name].append(value)
        print(f"# {name}: {measure}: {value:.2f}", file=sys.stderr, flush=True)


def report(results: Results, names: list[str], digits: int = 1) -> None:
    print(f"| Median (range) | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for measure, found in results.items():
        cells = [
            "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(
                statistics.median(it), min(it), max(it), n=digits
            )
            if it
            else ""
            for it in (found[name] for name in names)
        ]
        print(f"| {measure} | {' | '.join(cells)} |")


def ratio(ours: list[float], theirs: list[float]) -> str:
    """The geometric mean of each round's ratio, and half the width of its 95% confidence interval.

    The two figures of a round are taken one after the other, so a slow spell affects both.
    """
    if (
        len(ours) != len(theirs)
        or len(ours) < 2
        or not all(0 < it < math.inf for it in ours + theirs)
    ):
        return ""
    logs = [math.log(one / other) for one, other in zip(ours, theirs, strict=True)]
    mean = math.exp(statistics.mean(logs))
    error = scipy.stats.t.ppf(0.975, len(logs) - 1) * scipy.stats.sem(logs)
    return f"{mean:.3f} ± {mean * math.sinh(error):.3f}"


def report_ratios(results: Results, names: list[str]) -> None:
    ours, *others = names
    print(f"\n| {ours} relative to | {' | '.join(others)} |\n|{'---|' * len(names)}")
    for measure, found in results.items():
        print(f"| {measure} | {' | '.join(ratio(found[ours], found[it]) for it in others)} |")
