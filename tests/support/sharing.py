"""Work for both engines that shows when and where it ran."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tests.support.clusters import wait_for, workers


def on(node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.ray_node_id, soft=False)}


def parked(cluster):
    return [it for it in workers(cluster, None) if it.parked]


def take_slots(cluster, count):
    """Until just so many workers run, each with its slots. Work brings a parked one back."""
    wait_for(cluster, lambda: len(workers(cluster, None)) == len(workers(cluster)) == count, "them")
    ray.get(
        [ray.remote(lambda: 0).options(**on(it)).remote() for it in parked(cluster)], timeout=60
    )
    wait_for(cluster, lambda: not parked(cluster), "the workers to return")
    return workers(cluster)


class SparkTasks:
    """Each holds a slot until it is let go."""

    def __init__(self, folder):
        self._folder = folder

    def started(self):
        return len(list(self._folder.glob("started-*")))

    def let_go(self, number="all"):
        (self._folder / f"go-{number}").touch()


@contextlib.contextmanager
def spark_tasks(spark, count, folder):
    folder = Path(folder, f"spark-{time.monotonic_ns()}")
    folder.mkdir()

    def hold(number):
        (folder / f"started-{number}").touch()
        while not any((folder / f"go-{it}").exists() for it in (number, "all")):
            time.sleep(0.02)

    with ThreadPoolExecutor() as pool:
        job = pool.submit(spark.sparkContext.parallelize(range(count), count).foreach, hold)
        try:
            yield SparkTasks(folder)
        finally:
            SparkTasks(folder).let_go()
        job.result()


@contextlib.contextmanager
def all_parked(spark, cluster, folder):
    """Meanwhile Spark's tasks hold every slot."""
    slots = cluster.status().slots.total
    with spark_tasks(spark, slots, folder) as tasks:
        wait_for(cluster, lambda: tasks.started() == slots, "Spark to get every slot")
        yield tasks


def contest(spark, folder, enough, seconds=0.1):
    """Both engines get queues that last until each has run `enough` tasks after the other's first.

    Returns when each task ran, by engine. One that comes after the end returns at once.
    """
    folder = Path(folder, f"contest-{time.monotonic_ns()}")
    folder.mkdir()

    def work(engine):
        def count(name):
            return len(list(folder.glob(f"{name}-*")))

        if count("Ray") >= enough and count("Spark") >= enough:
            return None
        began = time.time()
        (folder / f"seen-{engine}").touch()
        if count("seen") == 2:
            (folder / f"{engine}-{began}").touch()
        time.sleep(seconds)
        return began, time.time()

    on_ray = [ray.remote(work).options(max_retries=0).remote("Ray")]
    ray.wait(on_ray)
    task = ray.remote(work).options(max_retries=0)
    on_ray += [task.remote("Ray") for _ in range(300)]
    on_spark = spark.sparkContext.parallelize(["Spark"] * 60, 60).map(work).collect()
    return {"Ray": list(filter(None, ray.get(on_ray))), "Spark": list(filter(None, on_spark))}


def most_at_once(spans):
    edges = sorted(edge for began, ended in spans for edge in ((began, 1), (ended, -1)))
    return max(itertools.accumulate(step for _, step in edges))


def assert_both_got_on(spans, slots):
    """Neither waited for the other's whole queue, and together they kept within the slots."""
    assert len(spans["Ray"]) < 300 and len(spans["Spark"]) < 60, {
        n: len(it) for n, it in spans.items()
    }
    assert most_at_once(spans["Ray"] + spans["Spark"]) == slots
