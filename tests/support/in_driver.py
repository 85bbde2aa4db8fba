"""Functions for `Application.run`. They are imported in a driver that has no pytest."""

import functools
import time

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_on_spark import ConfigError, plan_cluster, start_cluster, to_ray, to_spark
from tests.support.clusters import events, settle, wait_for, workers

_OBJECT = 16 << 20
_SECONDS_TO_HOLD = 4  # several looks by whatever enforces the limit


def full_heap(role, size):
    """Settings with which a JVM has touched all of its heap, and keeps its default collector."""
    options = f"-Xms{size} -XX:+AlwaysPreTouch -XX:+UseG1GC"
    return {f"spark.{role}.memory": size, f"spark.{role}.defaultJavaOptions": options}


def complaint(driver):
    try:
        return "warned", "\n".join(plan_cluster().warnings)
    except ConfigError as error:
        return "refused", str(error)


def start(**settings):
    return functools.partial(_start, settings)


def _start(settings, driver):
    driver.cluster = start_cluster(**settings)
    ray.init()
    return driver.cluster.plan


def on(node):
    return NodeAffinitySchedulingStrategy(node.ray_node_id, soft=False)


def use_everything(driver):
    """Each process reads a full store, and then the tasks take all that the worker advertises."""
    cluster, (node,) = driver.cluster, workers(driver.cluster)
    shape, head = cluster.plan.groups["worker"].shape, cluster.plan.head
    assert cluster.client_address and cluster.dashboard_link, "the head's services are up"
    frame = to_spark(to_ray(driver.spark.range(100_000)).map_batches(lambda batch: batch))
    assert frame.count() == 100_000
    in_head = [
        ray.put(np.ones(_OBJECT // 8)) for _ in range(head.object_store_memory // _OBJECT + 1)
    ]

    make = ray.remote(max_retries=0, scheduling_strategy=on(node))(lambda: np.ones(_OBJECT // 8))
    objects = [make.remote() for _ in range(2 * shape.object_store_memory // _OBJECT)] + in_head[:4]
    ray.wait(objects, num_returns=len(objects), fetch_local=False)
    share, hold = shape.memory // shape.cpus, _SECONDS_TO_HOLD

    @ray.remote(memory=share, max_retries=0, scheduling_strategy=on(node))
    def take(objects):
        total = sum(int(ray.get(it).sum()) for it in objects)
        taken = np.ones(share, np.uint8)
        began = time.time()
        time.sleep(hold)
        return total, int(taken[-1]), began, time.time()

    totals, _, began, ended = zip(
        *ray.get([take.remote(objects) for _ in range(shape.cpus)]), strict=True
    )
    assert set(totals) == {len(objects) * _OBJECT // 8}
    assert max(began) + 1 < min(ended), "they had it at the same time"
    assert workers(cluster) and not cluster.status().ended_nodes


def overeat(driver):
    """Returns the error of a task that takes memory until something stops it."""

    @ray.remote(max_retries=0)
    def eat():
        taken = []
        while len(taken) < 100:
            taken.append(np.ones(64 << 20, np.uint8))
            time.sleep(0.05)
        time.sleep(60)

    try:
        ray.get(eat.remote())
    except ray.exceptions.RayError as error:
        return f"{type(error).__name__}: {error}"
    return None


def failures_once_replaced(driver):
    cluster = driver.cluster
    wait_for(cluster, lambda: events(cluster, "failed"), "a failure")
    settle(cluster, 1)
    assert ray.get(ray.remote(lambda: 7).remote()) == 7
    return [it.message for it in events(cluster, "failed")]
