"""Thirty-two real workers: all join and work, a quarter are killed and replaced, nothing is left.

python -m benchmarks.many_workers [--workers 32]
"""

import argparse
import logging
import time

import ray

from benchmarks.trials import idle_percent, on, python_and_ray_megabytes, timed, workers
from ray_on_spark import start_cluster
from ray_on_spark.node.processes import adopt_orphans
from tests.support.clusters import raylet_of
from tests.support.leaks import nothing_left
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

PATIENCE = 600


def run_a_task_on_each(count: int) -> None:
    nodes = workers()
    tasks = [on(it, lambda: ray.get_runtime_context().get_node_id()).remote() for it in nodes]
    assert set(ray.get(tasks, timeout=PATIENCE)) == {it["NodeID"] for it in nodes}
    assert len(nodes) == count, f"Ray has {len(nodes)} workers"


def say(measure: str, value: float) -> None:
    print(f"| {measure} | {value:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=32)
    count = parser.parse_args().workers
    adopt_orphans()
    small = {"cpus": 1, "memory": "200m", "object_store_memory": "100m"}
    with (
        spark_session(f"local-cluster[2,{-(-count // 2)},1024]", executors=2) as spark,
        nothing_left(spark),
    ):
        began = time.monotonic()
        with start_cluster(spark, max_workers=count, progress=False, **small) as cluster:
            say(f"All {count} have joined (s)", time.monotonic() - began)
            ray.init(logging_level=logging.ERROR, log_to_driver=False)
            say("Then a task has run on each (s)", timed(lambda: run_a_task_on_each(count)))
            assert not cluster.status().ended_nodes, "a node was launched twice"
            say("Memory of all but the JVMs (MB PSS)", python_and_ray_megabytes())

            victims = [it.node_id for it in cluster.status().nodes if it.group != "head"][::4]

            def replace() -> None:
                wait_until(lambda: len(cluster.status().ended_nodes) >= len(victims), "their ends")
                cluster.wait_for_workers(count, PATIENCE)
                wait_until(lambda: len(workers()) == count, "Ray to agree", PATIENCE)
                run_a_task_on_each(count)

            for raylet in [raylet_of(it) for it in victims]:
                raylet.kill()
            say(f"{len(victims)} killed at once, to a task on each again (s)", timed(replace))
            ended = {it.node_id: it.cause for it in cluster.status().ended_nodes}
            assert ended == dict.fromkeys(victims, "crashed"), ended

            say("The driver's Python, idle (% of a core)", idle_percent(settle=False))
            say("Close (s)", timed(cluster.close))
    print("Nothing was left.")


if __name__ == "__main__":
    main()
