"""How long one engine's work waits while the other engine's work does not end.

These are further rows of `benchmarks.sharing`, which runs them.
"""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from benchmarks.trials import Figures, timed
from ray_on_spark import start_cluster
from tests.support.clusters import settle, workers
from tests.support.connect import connect_session
from tests.support.sharing import RayTasks, Trainer, spark_tasks, take_slots
from tests.support.waiting import wait_until

SLOTS = 2
TRIES = 3
# So long after Spark's last job, the cluster has forgotten that it had to oversubscribe.
SECONDS_TO_FORGET = 6


def query_start(spark: Any) -> float:
    asked = time.time()
    return min(spark.sparkContext.parallelize([0], 1).map(lambda _: time.time()).collect()) - asked


def task_start() -> float:
    asked = time.time()
    return ray.get(ray.remote(lambda: time.time()).remote()) - asked


def rested(cluster: Any) -> None:
    time.sleep(SECONDS_TO_FORGET)
    take_slots(cluster, len(workers(cluster)))


@contextlib.contextmanager
def actors() -> Iterator[list[Any]]:
    made = [ray.remote(num_cpus=1)(Trainer).remote() for _ in range(SLOTS)]
    ray.get([it.steps.remote() for it in made])
    yield made
    for actor in made:
        ray.kill(actor)


@contextlib.contextmanager
def spark_is_full(spark: Any, folder: str) -> Iterator[None]:
    with spark_tasks(spark, SLOTS, folder) as tasks:
        wait_until(lambda: tasks.started() == SLOTS, "Spark to get every slot")
        time.sleep(1)
        yield


def spark_beside_reservations(spark: Any, cluster: Any, folder: str) -> Figures:
    with actors() as idle:
        for _ in range(TRIES):
            rested(cluster)
            yield "A query's start beside idle actors on every CPU (s)", query_start(spark)
        with spark_is_full(spark, folder):
            for _ in range(TRIES):
                seconds = timed(lambda: ray.get(idle[0].steps.remote()))
                yield "A call to such an actor while Spark has its slot (ms)", 1000 * seconds
    group = placement_group([{"CPU": 1}] * SLOTS)
    group.wait(60)
    for _ in range(TRIES):
        rested(cluster)
        yield "A query's start beside an empty placement group (s)", query_start(spark)
    remove_placement_group(group)


def spark_beside_work(spark: Any, cluster: Any, folder: str) -> Figures:
    with actors() as trainers:
        ray.get([it.start.remote() for it in trainers])
        for _ in range(TRIES):
            rested(cluster)
            yield "A query's start beside busy trainers on every CPU (s)", query_start(spark)
            yield "The next query's start, at once (s)", query_start(spark)
        assert all(ray.get([it.stop_and_check.remote() for it in trainers]))
    with RayTasks(folder, SLOTS) as tasks:
        wait_until(lambda: tasks.started() == SLOTS, "Ray's tasks")
        for _ in range(TRIES):
            rested(cluster)
            yield "A query's start beside long tasks on every CPU (s)", query_start(spark)


def ray_beside_spark(spark: Any, cluster: Any, folder: str) -> Figures:
    for _ in range(TRIES):
        rested(cluster)
        with spark_is_full(spark, folder):
            yield "A Ray task's start while long Spark tasks have every slot (s)", task_start()
    most = cluster.status().groups[0].max_workers
    for _ in range(TRIES):
        cluster.scale(0)
        settle(cluster, 0)
        cluster.adapt(minimum=0, maximum=most)
        with spark_is_full(spark, folder):
            yield "The same from zero workers (s)", task_start()


def waits(spark: Any, cluster: Any) -> Figures:
    """It ends with fewer workers than it began with."""
    with tempfile.TemporaryDirectory() as folder:
        for part in (spark_beside_reservations, spark_beside_work, ray_beside_spark):
            yield from part(spark, cluster, folder)


def over_connect(master: str, cpus: int) -> Figures:
    """Over a remote server the time includes the whole query, since no RDD can be run."""
    sizes = {"max_workers": SLOTS // cpus, "cpus": cpus}
    with connect_session(master=master) as spark:
        spark.range(1).collect()
        with start_cluster(spark, progress=False, **sizes) as cluster:
            ray.init(log_to_driver=False)
            for _ in range(TRIES):
                rested(cluster)
                seconds = timed(spark.range(0, 2, 1, 2).collect)
                yield "A query over Spark Connect while idle workers hold every slot (s)", seconds
