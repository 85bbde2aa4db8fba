"""Time each transfer against Spark's own identity `mapInArrow`, with default settings.

python -m benchmarks.data_speed [--megabytes 500] [--runs 9] [--master local[2]]
"""

import argparse
import gc
import logging
import statistics
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import ray
from pyspark.sql import DataFrame, SparkSession

from benchmarks.data_trials import driver_growth, read_every_value
from benchmarks.trials import ratio, wall_and_cpu_seconds
from ray_on_spark import map_in_ray, start_cluster, to_ray, to_spark
from tests.support.sparks import spark_session

SECONDS_TO_CLEAN_UP = 3  # so that no run pays for freeing the blocks or actors of the last
SECONDS_FOR_THE_BASELINE = 15  # on some kernels its connection with the JVM can stall for good
RUNS_AT_SCALE = 3  # the first at a new size pays for pages that the store has never touched
ROW_BYTES = 250  # in Arrow
COLUMNS = [
    "id",
    "md5(string(id)) as text",
    f"array({', '.join(f'float(id % {7 + place})' for place in range(50))}) as features",
]
ROUTES: dict[str, Callable[[DataFrame], DataFrame]] = {
    "mapInArrow": lambda df: df.mapInArrow(lambda batches: batches, df.schema),
    "to_spark(to_ray(df))": lambda df: to_spark(to_ray(df)),
    "map_in_ray": lambda df: map_in_ray(df, lambda batch: batch, df.schema),
    "map_in_ray, batch_size=256": lambda df: map_in_ray(
        df, lambda it: it, df.schema, batch_size=256
    ),
}


class Case(NamedTuple):
    label: str
    route: str
    df: DataFrame


def table(spark: SparkSession, rows: int) -> DataFrame:
    return spark.range(0, rows, 1, min(rows, 8)).selectExpr(*COLUMNS)


def measure(route: str, df: DataFrame) -> tuple[float, float, float, float]:
    """Seconds, CPU seconds, and the rise in megabytes of the driver's Python and of its JVM."""
    gc.collect()
    time.sleep(SECONDS_TO_CLEAN_UP)
    context = df.sparkSession.sparkContext
    context.addJobTag("measured")
    alarm = threading.Timer(SECONDS_FOR_THE_BASELINE, context.cancelJobsWithTag, ["measured"])
    if route == "mapInArrow":
        alarm.start()
    try:
        with driver_growth() as growth:
            seconds, cpu_seconds = wall_and_cpu_seconds(lambda: read_every_value(ROUTES[route](df)))
            return seconds, cpu_seconds, growth[0], growth[1]
    except Exception:
        if not alarm.finished.is_set():
            raise
    finally:
        alarm.cancel()
    print("Spark's own mapInArrow stalled, and is run again.", flush=True)
    return measure(route, df)


def compare(cases: list[Case], runs: int) -> None:
    """The cases take turns, so that the machine's moods fall on each alike."""
    rounds = [[measure(it.route, it.df) for it in cases] for _ in range(runs)]
    baseline, its_cpu = ([it[0][place] for it in rounds] for place in (0, 1))
    for (label, route, _), results in zip(cases, zip(*rounds, strict=True), strict=True):
        seconds, cpu, python, jvm = map(list, zip(*results, strict=True))
        median = statistics.median(seconds)
        print(
            f"| {label} | {route} | {median:.2f} ({min(seconds):.2f}-{max(seconds):.2f}) "
            f"| {ratio(seconds, baseline)} | {statistics.median(cpu):.2f} | {ratio(cpu, its_cpu)} "
            f"| {max(python):.0f} | {max(jvm):.0f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--master", default="local[2]")
    parser.add_argument("--scale", type=int, nargs="*", default=[500, 5000])
    options = parser.parse_args()
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    settings = {"spark.executor.memory": "1g", "spark.executor.extraJavaOptions": ""}
    with spark_session(options.master, settings) as spark, start_cluster(spark, progress=False):
        ray.init()
        routes = list(ROUTES)
        for route in routes:  # warms the JVM, and starts Spark's Python processes
            measure(route, table(spark, 200_000))
        print("| Data | Route | Seconds | Ratio | CPU s | Ratio | Python (+MB) | JVM (+MB) |")
        baseline, *ours = routes
        compare([Case("One row", it, table(spark, 1)) for it in routes[:2]], options.runs)
        df = table(spark, options.megabytes * 10**6 // ROW_BYTES)
        for route in ours:
            label = f"{options.megabytes} MB"
            compare([Case(label, baseline, df), Case(label, route, df)], options.runs)
        for route in ours[:2]:
            sizes = {it: table(spark, it * 10**6 // ROW_BYTES) for it in options.scale}
            if sizes:
                compare([Case(f"{it} MB", route, df) for it, df in sizes.items()], RUNS_AT_SCALE)


if __name__ == "__main__":
    main()
