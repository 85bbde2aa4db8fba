"""What two idle workers on `local[2]` cost, with default settings.

python -m benchmarks.idle [--runs 3]
"""

import argparse
import time
from collections import defaultdict

import psutil

import ray_on_spark
from benchmarks.trials import (
    Figures,
    Results,
    bytes_of,
    let_settle,
    own_ray_processes,
    record,
    report,
)
from ray_on_spark.config.units import MIB
from ray_on_spark.node.processes import adopt_orphans
from tests.support.sparks import spark_session

SECONDS = 10


def cpu_seconds(processes: set[psutil.Process]) -> float:
    return sum(sum(it.cpu_times()[:2]) for it in processes)


def measure(when: str) -> Figures:
    let_settle()
    processes = own_ray_processes()
    before = cpu_seconds(processes)
    time.sleep(SECONDS)
    yield f"{when}: CPU (% of a core)", 100 * (cpu_seconds(processes) - before) / SECONDS
    yield f"{when}: memory (MiB PSS)", bytes_of(processes) / MIB
    yield f"{when}: processes", len(processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    results: Results = defaultdict(lambda: defaultdict(list))
    adopt_orphans()
    with spark_session("local[2]") as spark:
        for _ in range(parser.parse_args().runs):
            with ray_on_spark.start_cluster(spark, min_workers=2, max_workers=2) as cluster:
                assert cluster.client_address  # by then, all that starts unasked has begun to
                record(results, "ray-on-spark", measure("Idle"))
                assert cluster.dashboard_link
                record(results, "ray-on-spark", measure("Once the dashboard has been used"))
    report(results, ["ray-on-spark"])


if __name__ == "__main__":
    main()
