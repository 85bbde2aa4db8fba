"""Work for both engines that shows when and where it ran."""

import contextlib
import hashlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tests.support.clusters import wait_for, workers

POOL = "spark.scheduler.pool"


def _trainer():
    """Made here, so that it is pickled by value: the workers cannot import the tests."""

    class Trainer:
        """It computes in a thread of its own, as Ray Train's workers do, so Ray sees no call."""

        def __init__(self):
            self._steps, self._digest, self._stop = 0, b"", threading.Event()
            self._thread = threading.Thread(target=self._train, daemon=True)

        def start(self):
            self._thread.start()

        def steps(self):
            return self._steps

        def stop_and_check(self):
            """Whether it has worked, and got what an undisturbed run of as many steps gets."""
            self._stop.set()
            self._thread.join()
            again = b""
            for _ in range(self._steps):
                again = hashlib.sha256(again).digest()
            return self._steps > 0 and again == self._digest

        def _train(self):
            while not self._stop.is_set():
                sum(range(20_000))
                self._steps, self._digest = self._steps + 1, hashlib.sha256(self._digest).digest()

    return Trainer


Trainer = _trainer()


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


class RayTasks(SparkTasks):
    """Each holds a CPU until it is let go. They may not be retried."""

    def __init__(self, folder, count):
        super().__init__(Path(folder, f"ray-{time.monotonic_ns()}"))
        self._folder.mkdir()
        task = ray.remote(max_retries=0)(_holding(self._folder))
        self._results = [task.remote(it) for it in range(count)]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.let_go()
        if not any(error):
            ray.get(self._results, timeout=120)


def _holding(folder):
    def hold(number):
        (folder / f"started-{number}").touch()
        while not any((folder / f"go-{it}").exists() for it in (number, "all")):
            time.sleep(0.02)

    return hold


@contextlib.contextmanager
def spark_tasks(spark, count, folder):
    folder = Path(folder, f"spark-{time.monotonic_ns()}")
    folder.mkdir()
    hold = _holding(folder)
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
