"""What differs most between releases, on whatever is installed. CI runs it on the oldest too."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

from ray_on_spark import ClusterClosedError
from tests.support.clusters import (
    ending_of,
    node_id_task,
    raylet_of,
    settle,
    small_cluster,
    wait_for,
    workers,
)
from tests.support.drivers import script
from tests.support.sparks import spark_session

pytestmark = pytest.mark.slow


def test_start_scale_and_close():
    with (
        spark_session("local-cluster[1,2,1024]", executors=1) as spark,
        small_cluster(
            spark, min_workers=0, max_workers=1, cpus=2, idle_timeout=3, dashboard=True
        ) as cluster,
    ):
        # More than fit, so that the autoscaler also meets demand above the maximum.
        (ran_on,) = set(ray.get([node_id_task().remote() for _ in range(5)], timeout=90))
        (node,) = settle(cluster, 1)
        assert (node.ray_node_id, node.resources["CPU"].total) == (ran_on, 2)
        assert cluster.dashboard_link
        assert ending_of(cluster, node).cause == "idle"
        cluster.scale(1)
        cluster.wait_for_workers(1, timeout=90)


def test_a_worker_spills_into_its_own_folder():
    with (
        spark_session("local[1]") as spark,
        small_cluster(spark, max_workers=1) as cluster,
    ):
        _held = [ray.remote(lambda: bytes(40 << 20)).remote() for _ in range(4)]
        wait_for(cluster, lambda: workers(cluster)[0].spilled_bytes >= 40 << 20, "a spill")
        folder = raylet_of("worker-1").environ()["RAY_ON_SPARK_NODE_FOLDER"]
        assert list(Path(folder).glob("ray/session_latest/ray_spilled_objects*/*"))


def test_a_call_that_waits_while_the_cluster_closes_gets_an_exception():
    with spark_session("local[1]") as spark, ThreadPoolExecutor() as pool:
        with small_cluster(spark, min_workers=0, max_workers=1) as cluster:
            never = ray.remote(resources={"none has it": 1})(lambda: 1).remote()
            waiting = pool.submit(ray.get, never)
            wait_for(cluster, lambda: cluster.status().demand, "the task to wait")
        assert isinstance(waiting.exception(timeout=30), ClusterClosedError)


def test_the_owner_outlives_a_thread_that_drops_references_while_ray_disconnects(tmp_path):
    text = """
        def keep_dropping_references():
            ray.init()
            held = [ray.put(0) for _ in range(5000)]
            def drop():
                while held:
                    held.pop()
                    time.sleep(0.005)
            threading.Thread(target=drop, daemon=True).start()
            return held

        with start_cluster(min_workers=0, max_workers=1, dashboard=False):
            first = keep_dropping_references()
            ray.shutdown()
            assert first
            second = keep_dropping_references()
        assert second
        print("the last line")
    """
    with script(text, tmp_path / "log") as process:
        code = process.wait(120)
    assert (code, "the last line" in (tmp_path / "log").read_text()) == (0, True)
