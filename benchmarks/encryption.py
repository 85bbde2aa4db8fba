"""What it costs to close a cluster, and to encrypt it. The three take turns on one Spark.

python -m benchmarks.encryption [--runs 3]
"""

import argparse
import time
from collections import defaultdict, deque
from typing import Any

import ray

from benchmarks.contenders import STORE_BYTES
from benchmarks.data_trials import read_every_value
from benchmarks.throughput import empty_tasks, megabytes_per_second
from benchmarks.trials import Figures, Results, record, report, shared_spark, timed, warm_up
from ray_on_spark import start_cluster, to_ray, to_spark

SETTINGS: dict[str, dict[str, Any]] = {
    "Open": {"authenticate": False},
    "Default": {},
    "Encrypted": {"encrypt": True},
}


def trial(spark: Any, name: str) -> Figures:
    table = spark.range(0, 200_000, 1, 4).selectExpr("id", "repeat(string(id % 10), 1000) as text")
    began = time.monotonic()
    sizes = {"max_workers": 2, "cpus": 1, "object_store_memory": STORE_BYTES}
    with start_cluster(progress=False, **sizes | SETTINGS[name]):
        ray.init(log_to_driver=False)
        ray.get(ray.remote(lambda: 1).remote())
        yield "Call to first result, 2 workers (s)", time.monotonic() - began
        warm_up()
        yield from empty_tasks()
        yield "Object transfer between nodes (MB/s)", megabytes_per_second()
        trips = (timed(lambda: read_every_value(to_spark(to_ray(table)))) for _ in range(4))
        yield "200 MB of rows to Ray and back (s)", min(trips)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    results: Results = defaultdict(lambda: defaultdict(list))
    order, runs = deque(SETTINGS), parser.parse_args().runs
    with shared_spark() as spark:
        spark.range(0, 8, 1, 8).rdd.count()  # warm executors
        for _ in range(runs):
            for name in order:
                record(results, name, trial(spark, name))
            order.rotate()
    report(results, list(SETTINGS))


if __name__ == "__main__":
    main()
