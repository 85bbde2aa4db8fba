"""A real job on an embedded Spark: the cluster grows from zero, does the work and shrinks."""

from __future__ import annotations

import logging
import time

from ..api import start_cluster
from ..config.units import counted
from ..driver.auth.variables import environment
from ..driver.embedded_spark import NO_USAGE_REPORTS, embedded_spark

_TASKS = 16
_POINTS_EACH = 2_000_000


def run_demo() -> None:
    def count_hits(seed: int) -> tuple[int, str]:
        import random

        draw = random.Random(seed).random
        hits = sum(draw() ** 2 + draw() ** 2 < 1 for _ in range(_POINTS_EACH))
        return hits, ray.get_runtime_context().get_node_id()

    print("Starting a local Spark with two task slots.", flush=True)
    with (
        environment(NO_USAGE_REPORTS),
        embedded_spark("local[2]") as spark,
        start_cluster(
            spark, name="demo", min_workers=0, max_workers=2, idle_timeout=3, dashboard=False
        ) as cluster,
    ):
        import ray

        ray.init(logging_level=logging.ERROR, log_to_driver=False)
        print(f"Sending {_TASKS} Ray tasks to a cluster that has no workers yet.", flush=True)
        task = ray.remote(count_hits)
        hits, nodes = zip(*ray.get([task.remote(seed) for seed in range(_TASKS)]), strict=True)
        pi = 4 * sum(hits) / (_TASKS * _POINTS_EACH)
        print(f"Pi is about {pi:.4f}, from {counted(len(set(nodes)), 'worker')}.")
        print("Waiting for the idle workers to give their slots back.", flush=True)
        while (status := cluster.status()).slots.held_by_ray or len(status.nodes) > 1:
            time.sleep(0.2)
        print("\nWhat happened:", *cluster.events(), sep="\n  ")
        print(f"\nSpark has {status.slots.free} of its {status.slots.total} slots free again.")
