"""How quickly, and how fairly, two slots pass between Spark and Ray. All settings are defaults."""

import argparse
import contextlib
import itertools
import logging
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray

from benchmarks.trials import Figures, Results, let_settle, record, report, timed
from benchmarks.waits import over_connect, waits
from ray_on_spark import start_cluster
from tests.support.sharing import POOL
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

SLOTS = 2
# By default the first gets two workers of one slot, and the second one worker of two.
MASTERS = {"Two narrow workers": ("local[2]", 0), "One wide worker": ("local-cluster[1,2,1024]", 1)}
SECONDS_OF_BOTH_QUEUES = 48
Span = tuple[float, float]
Timeline = dict[str, list[Span]]  # by engine


class Engines:
    """Runs tasks that keep a core busy, and keeps when each ran."""

    def __init__(self, spark: Any) -> None:
        def burn(seconds: float, not_after: float = float("inf")) -> Span:
            began = time.time()
            while time.time() < began + seconds and began < not_after:
                pass
            return began, time.time()

        self.spark = spark
        self.timeline: Timeline = defaultdict(list)
        self._burn, self._remote_burn = burn, ray.remote(burn)

    def on_spark(self, tasks: int, seconds: float, **limit: float) -> list[Span]:
        burn = self._burn
        rdd = self.spark.sparkContext.parallelize(range(tasks), tasks)
        return self._keep("Spark", rdd.map(lambda _: burn(seconds, **limit)).collect())

    def on_ray(self, tasks: int, seconds: float, **limit: float) -> list[Span]:
        calls = [self._remote_burn.remote(seconds, **limit) for _ in range(tasks)]
        return self._keep("Ray", ray.get(calls))

    def _keep(self, engine: str, spans: list[Span]) -> list[Span]:
        self.timeline[engine] += spans
        return spans


def wait_for_start(run: Callable[[int, float], list[Span]], tasks: int) -> float:
    asked = time.time()
    return min(began for began, _ in run(tasks, 0.05)) - asked


def steps_in_turn(engines: Engines, spark_alone: float, rounds: int = 6) -> Figures:
    ray_alone = statistics.median(timed(lambda: engines.on_ray(SLOTS, 2)) for _ in range(3))
    engines.timeline.clear()
    steps = [engines.on_spark, engines.on_ray] * rounds
    seconds = timed(lambda: [step(SLOTS, 2) for step in steps])
    yield (
        "Two-second steps in turn, against each alone (x)",
        seconds / rounds / (spark_alone + ray_alone),
    )


def hand_overs(engines: Engines, cluster: Any) -> Figures:
    for _ in range(8):
        engines.on_ray(SLOTS, 0.5)
        wait_until(lambda: cluster.status().slots.held_by_ray == SLOTS, "Ray to hold both slots")
        time.sleep(1.3)
        yield "Idle Ray to a waiting Spark job (s)", wait_for_start(engines.on_spark, SLOTS)
        engines.on_spark(SLOTS, 1)
        assert cluster.status().slots.held_by_ray == 0
        time.sleep(0.7)
        yield "Idle Spark to a waiting Ray task (s)", wait_for_start(engines.on_ray, 1)


def both_queues(engines: Engines, title: str, pools: list[str]) -> Figures:
    """Tasks that start after the end return at once, and do not count."""
    engines.timeline.clear()
    began, process = time.time(), psutil.Process()
    end, cpu = began + SECONDS_OF_BOTH_QUEUES, sum(process.cpu_times()[:2])
    tasks = SLOTS * SECONDS_OF_BOTH_QUEUES

    def in_pool(name: str) -> None:
        engines.spark.sparkContext.setLocalProperty(POOL, name)
        engines.on_spark(tasks // len(pools), 1, not_after=end)

    with ThreadPoolExecutor() as threads:
        queries = threads.map(in_pool, pools)
        engines.on_ray(tasks, 1, not_after=end)
        list(queries)
    cpu = (sum(process.cpu_times()[:2]) - cpu) / (time.time() - began)
    shares = {}
    for engine, spans in engines.timeline.items():
        spans[:] = [(start, min(stop, end)) for start, stop in spans if start < end]
        shares[engine] = 100 * sum(b - a for a, b in spans) / SLOTS / SECONDS_OF_BOTH_QUEUES
        yield f"{title}: {engine}'s part of the slot time (%)", shares[engine]
    yield f"{title}: slot time lost (%)", 100 - sum(shares.values())
    yield f"{title}: the driver's Python (% of a core)", 100 * cpu


@contextlib.contextmanager
def trickle(engines: Engines) -> Iterator[None]:
    def query() -> None:
        while not stop.wait(3):
            engines.spark.range(0, 1000, 1, SLOTS).selectExpr("id % 10").distinct().count()

    stop = threading.Event()
    engines.on_spark(4 * SLOTS, 1)
    with ThreadPoolExecutor() as pool:
        queries = pool.submit(query)
        try:
            yield
        finally:
            stop.set()
        queries.result()


@contextlib.contextmanager
def stream(engines: Engines) -> Iterator[None]:
    """Of batches that follow each other at once, each with more tasks than there are slots."""
    source = engines.spark.readStream.format("rate-micro-batch")
    rows = source.options(rowsPerBatch=2_000_000, numPartitions=2 * SLOTS).load()
    query = rows.selectExpr("sha2(string(value), 256)").writeStream.format("noop").start()
    try:
        wait_until(lambda: len(query.recentProgress) >= 2, "the stream")
        yield
    finally:
        query.stop()


def one_task_beside_spark(engines: Engines) -> Figures:
    for name, load in (("a trickle of queries", trickle), ("a stream", stream)):
        with load(engines):
            for _ in range(6):
                time.sleep(2.3)
                yield f"One Ray task beside {name} (s)", timed(lambda: engines.on_ray(1, 0))


def trial(master: str, executors: int, timelines: dict[str, Timeline]) -> Figures:
    with spark_session(master, executors=executors) as spark:
        engines = Engines(spark)
        engines.on_spark(SLOTS, 0.5)
        alone = statistics.median(timed(lambda: engines.on_spark(SLOTS, 2)) for _ in range(3))
        with start_cluster(spark, progress=False) as cluster:
            ray.init(logging_level=logging.ERROR)
            engines.on_ray(SLOTS, 1)
            assert cluster.client_address
            let_settle()
            yield from steps_in_turn(engines, alone)
            timelines["steps in turn"] = dict(engines.timeline)
            yield from both_queues(engines, "Both have long queues", ["default"])
            timelines["both have long queues"] = dict(engines.timeline)
            engines.timeline.clear()
            yield from hand_overs(engines, cluster)
            yield from one_task_beside_spark(engines)
            assert not cluster.status().ended_nodes, "no worker was ended"
            yield from waits(spark, cluster)


def under_fair(master: str, executors: int) -> Figures:
    with (
        spark_session(master, {"spark.scheduler.mode": "FAIR"}, executors) as spark,
        start_cluster(spark, progress=False) as cluster,
    ):
        engines = Engines(spark)
        ray.init(logging_level=logging.ERROR)
        engines.on_spark(SLOTS, 0.5)
        assert cluster.client_address
        for name, pools in (("one pool", ["default"]), ("three pools", ["a", "b", "c"])):
            engines.on_ray(SLOTS, 1)
            let_settle()
            yield from both_queues(engines, f"FAIR, {name}", pools)
        yield "FAIR: oversubscribed in all (s)", cluster.usage().oversubscribed_seconds


def lanes(timeline: Timeline) -> Iterator[tuple[str, int, Span]]:
    """Tasks do not know their slot, so each is drawn in the first lane that is free."""
    free_at: list[float] = []
    for span, engine in sorted((it, name) for name, spans in timeline.items() for it in spans):
        lane = next((n for n, at in enumerate(free_at) if at <= span[0]), len(free_at))
        free_at[lane : lane + 1] = [span[1]]
        yield engine, lane, span


def draw(timelines: dict[str, dict[str, Timeline]], path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colours = {"Spark": "C1", "Ray": "C0"}
    panels = [(f"{a}, {b}", it) for a, found in timelines.items() for b, it in found.items()]
    figure = Figure(figsize=(8, 1.15 * len(panels) + 0.6), layout="constrained")
    for axes, (title, timeline) in zip(figure.subplots(len(panels)), panels, strict=True):
        zero = min(start for start, _ in itertools.chain(*timeline.values()))
        for engine, lane, (start, stop) in lanes(timeline):
            axes.barh(lane, stop - start, 0.8, start - zero, color=colours[engine])
        axes.set_yticks(range(SLOTS), [f"slot {it + 1}" for it in range(SLOTS)])
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.margins(x=0)
    axes.set_xlabel("Seconds")
    keys = [Patch(color=colour, label=engine) for engine, colour in colours.items()]
    figure.legend(handles=keys, loc="outside upper right", ncols=2, frameon=False)
    Path(path).parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=list(MASTERS), default=list(MASTERS))
    parser.add_argument("--chart")
    options = parser.parse_args()
    results: Results = defaultdict(lambda: defaultdict(list))
    timelines: dict[str, dict[str, Timeline]] = {name: {} for name in options.only}
    for _, name in itertools.product(range(options.runs), options.only):
        record(results, name, trial(*MASTERS[name], timelines[name]))
        record(results, name, under_fair(*MASTERS[name]))
    for name in options.only:  # last, since PySpark allows no classic session after a remote one
        master, executors = MASTERS[name]
        record(results, name, over_connect(master, SLOTS if executors else 1))
    report(results, options.only, digits=2)
    if options.chart:
        draw(timelines, options.chart)


if __name__ == "__main__":
    main()
