"""Random kills and resizes under load. Fails on a wrong answer, a leak or growing memory.

python -m benchmarks.soak [--minutes 30] [--seed 1]
"""

import argparse
import contextlib
import hashlib
import logging
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import ray.train

from benchmarks.trials import bytes_of
from ray_on_spark import RayCluster
from tests.support.clusters import (
    executor_of,
    processes_of,
    raylet_of,
    settle,
    small_cluster,
    supervisor_of,
    workers,
)
from tests.support.leaks import active_job_groups
from tests.support.processes import alive
from tests.support.sharing import parked, take_slots
from tests.support.sparks import spark_session

BATCH = 20
ALLOWED_GROWTH_MB = 25
ALLOWED_MISSES = 2  # of a trouble that has never found a victim

# Ray never finds room for the trainers' placement group while tasks take each CPU that comes free.
TASKS_MAY_START = threading.Lock()


def keep_busy(done: threading.Event) -> int:
    @ray.remote(max_retries=-1)
    def square(number: int) -> int:
        time.sleep(0.2)
        return number * number

    answered = 0
    while not done.is_set():
        with TASKS_MAY_START:
            pass
        numbers = range(answered, answered + BATCH)
        assert ray.get([square.remote(n) for n in numbers], timeout=600) == [n * n for n in numbers]
        answered += BATCH
    return answered


def train(trainers: int) -> str:
    """Returns a digest of the model, which the same rows must always give."""
    from ray.train.xgboost import XGBoostTrainer

    def on_each_trainer() -> None:
        import xgboost

        rows = np.random.default_rng(ray.train.get_context().get_world_rank()).random((20_000, 20))
        matrix = xgboost.DMatrix(rows, label=rows[:, 0] + rows[:, 1] > 1, nthread=1)
        model = xgboost.train({"nthread": 1, "tree_method": "hist"}, matrix, num_boost_round=300)
        Path(folder, "digest").write_text(hashlib.sha256(model.save_raw()).hexdigest())

    with tempfile.TemporaryDirectory() as folder:
        scaling = ray.train.ScalingConfig(num_workers=trainers)
        storage = ray.train.RunConfig(storage_path=folder)
        XGBoostTrainer(on_each_trainer, scaling_config=scaling, run_config=storage).fit()
        return Path(folder, "digest").read_text()


def troubles(
    spark: Any, cluster: RayCluster, rng: random.Random, models: set[str]
) -> dict[str, Callable[[], Any]]:
    def victim() -> str:
        return rng.choice(workers(cluster)).node_id

    def executor() -> psutil.Process:
        return executor_of(victim())

    def query() -> None:
        assert spark.range(0, 1000, 1, 4).selectExpr("sum(id)").first()[0] == 499_500

    def long_queue(tasks: int = 40) -> None:
        numbers = spark.sparkContext.parallelize(range(tasks), tasks)
        assert numbers.map(lambda it: time.sleep(0.5) or it).sum() == sum(range(tasks))

    def while_parked(trouble: Callable[[str], Any]) -> None:
        """Spark's queue lasts through the trouble, so that it can meet any step of a hand-over."""
        cluster.scale(3)
        with ThreadPoolExecutor() as pool:
            queue = pool.submit(long_queue)
            while not (queue.done() or (found := parked(cluster))):
                time.sleep(0.05)
            if not queue.done():
                trouble(found[0].node_id)
        queue.result()

    def train_beside_queries() -> None:
        """The trainers reserve every CPU that Ray has."""
        cluster.scale(3)
        settle(cluster, 3)
        with TASKS_MAY_START, ThreadPoolExecutor() as pool:
            model = pool.submit(train, 3)
            while not model.done():
                long_queue(tasks=6)
                query()
        models.add(model.result())
        assert len(models) == 1, "training gave another model than the first time"

    def kill_a_slot_task() -> None:
        rng.choice(alive(executor().children(recursive=True), _holds_a_slot)).kill()

    return {
        "kill a raylet": lambda: raylet_of(victim()).kill(),
        "kill a supervisor": lambda: supervisor_of(victim()).kill(),
        "kill a node agent": lambda: supervisor_of(victim()).parent().kill(),
        "kill a task's Python": kill_a_slot_task,
        "kill an executor": lambda: executor().kill(),
        "kill the autoscaler": lambda: processes_of("head", "autoscaler.monitor")[0].kill(),
        "cancel all jobs": spark.sparkContext.cancelAllJobs,
        "scale": lambda: cluster.scale(rng.randint(1, 3), force=rng.random() < 0.5),
        "adapt": lambda: cluster.adapt(minimum=0, maximum=rng.randint(1, 3)),
        "a Spark query": query,
        "a long Spark queue": long_queue,
        "XGBoost beside queries": train_beside_queries,
        "change the share": lambda: cluster.adapt(ray_share=rng.choice([0.25, 0.5, 0.75])),
        "kill a parked raylet": lambda: while_parked(lambda it: raylet_of(it).kill()),
        "shrink while parked": lambda: while_parked(lambda _: cluster.scale(1)),
    }


def _holds_a_slot(process: psutil.Process) -> bool:
    """A task is connected to its worker's node agent by a local socket."""
    is_a_task = "pyspark.daemon" in process.cmdline() and process.parent().name() != "java"
    return is_a_task and bool(process.net_connections("unix"))


def sizes() -> dict[str, float]:
    this = psutil.Process()
    return {
        "driver MB": this.memory_info().rss / 1e6,
        "proxy MB": processes_of("head", "/code boot")[0].memory_info().rss / 1e6,
        "head's agents MB": bytes_of(processes_of("head", "Agent")) / 1e6,
        "driver threads": threading.active_count(),
        "driver descriptors": this.num_fds(),
    }


def soak(spark: Any, cluster: RayCluster, minutes: float, rng: random.Random) -> None:
    done, deadline = threading.Event(), time.monotonic() + 60 * minutes
    cluster.scale(3)
    models = {train(3)}  # undisturbed
    choices, samples = troubles(spark, cluster, rng, models), []
    tried, made = Counter(), Counter()
    with ThreadPoolExecutor() as pool:
        load = pool.submit(keep_busy, done)
        try:
            while time.monotonic() < deadline and not load.done():
                time.sleep(rng.uniform(5, 20))
                name = rng.choice(list(choices))
                print(f"# {deadline - time.monotonic():.0f} s left: {name}", file=sys.stderr)
                tried[name] += 1
                with contextlib.suppress(IndexError, ValueError, psutil.Error):  # no victim now
                    choices[name]()
                    made[name] += 1
                assert made[name] or tried[name] <= ALLOWED_MISSES, f"{name!r} finds no victim"
                samples.append(sizes())
            cluster.scale(2)
        finally:
            done.set()
        print(f"{load.result()} right answers through {made.total()} troubles: {dict(made)}")
    assert {node.spark_job_group_id for node in take_slots(cluster, 2)} == active_job_groups(spark)
    kinds = Counter(it.kind for it in cluster.events())
    parkings = sum(it.details["parked"] for it in cluster.events() if it.kind == "handovers")
    told = kinds["lending"] + kinds["returning"] + kinds["handovers"]
    print(f"{parkings} parkings were counted, in {told} events")
    ended = [it.details["cause"] for it in cluster.events() if it.kind in ("removed", "failed")]
    print(f"{len(ended)} nodes ended: {dict(Counter(ended))}")
    print(f"The cores were oversubscribed for {cluster.usage().oversubscribed_seconds:.0f} s")
    quarter = len(samples) // 4
    for name in samples[0]:
        early = statistics.median(it[name] for it in samples[quarter : 2 * quarter])
        late = statistics.median(it[name] for it in samples[-quarter:])
        print(f"{name}: {early:.0f} in the second quarter, {late:.0f} in the last")
        assert late - early < (ALLOWED_GROWTH_MB if name.endswith("MB") else 10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    logging.getLogger("ray_on_spark").setLevel(logging.ERROR)
    conf = {"spark.deploy.maxExecutorRetries": "-1"}
    with (
        spark_session("local-cluster[2,2,1024]", conf, executors=2) as spark,
        small_cluster(spark, connect=False, max_workers=2, reserve_for_spark=1) as cluster,
    ):
        ray.init(log_to_driver=False)
        soak(spark, cluster, options.minutes, random.Random(options.seed))
    print("Nothing was left after the close.")


if __name__ == "__main__":
    main()
