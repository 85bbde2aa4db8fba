"""A standalone Spark on two hosts that share no address, HOME or temp folder with the driver."""

import contextlib
import os
import socket
import time

import numpy as np
import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_on_spark import ConfigError, start_cluster
from tests.support.clusters import ending_of, events, settle, small_cluster, wait_for, workers
from tests.support.databricks import AUTOSCALING, databricks_runtime
from tests.support.hosts import GPU_ADDRESSES, standalone_cluster
from tests.support.processes import alive, running
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

DYNAMIC = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.maxExecutors": "2",
}
GPUS = {"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": "0.5"}


@pytest.fixture(scope="module")
def site():
    with standalone_cluster(gpus=True) as started:
        yield started


@contextlib.contextmanager
def application(site, conf, executors):
    """Fails if Ray leaves anything on a host."""
    with spark_session(site.master_url, site.conf(conf), executors) as spark:
        yield spark

        def left():
            files = [it for host in site.hosts for it in host.temp_files() if "ros-" in it]
            return files + [it for host in site.hosts for it in host.processes("/ros-")]

        wait_until(lambda: not left(), lambda: f"these to go: {left()}")


def executor_ids(spark):
    found = spark.sparkContext._jsc.sc().getExecutorIds()
    return {found.apply(index) for index in range(found.size())}


def run_on(node, function, *arguments, **options):
    here = NodeAffinitySchedulingStrategy(node.ray_node_id, soft=False)
    return ray.remote(function).options(scheduling_strategy=here, **options).remote(*arguments)


def visible_devices(node):
    return ray.get(run_on(node, lambda: os.environ["CUDA_VISIBLE_DEVICES"], num_gpus=1))


def test_dynamic_allocation_follows_ray_and_keeps_the_executor_of_a_parked_workers_objects(site):
    conf = {
        **DYNAMIC,
        "spark.dynamicAllocation.initialExecutors": "1",
        "spark.dynamicAllocation.executorIdleTimeout": "4s",
    }
    with application(site, conf, executors=1) as spark:
        first = executor_ids(spark)
        with small_cluster(spark, cpus=None, max_workers=1, idle_timeout="1h") as cluster:
            assert executor_ids(spark) == first, "it starts on the executor that is there"
            cluster.scale(5)
            cluster.wait_for_workers(4, timeout=90)
            (queued,) = workers(cluster, "queued")
            assert queued.reason == "waiting for 1 Spark slot: of 4, Ray holds 4 and 0 are free"

            cluster.scale(4)
            holder, *others = settle(cluster, 4)
            made = run_on(holder, lambda: np.arange(1 << 20), max_retries=0)
            ray.wait([made], fetch_local=False)
            cluster.adapt(minimum=0)

            def stay_busy_on_the_other_host(_, host=holder.host):
                time.sleep(3 if socket.gethostname() == host else 15)

            spark.sparkContext.parallelize(range(4), 4).foreach(stay_busy_on_the_other_host)
            wait_for(cluster, lambda: len(executor_ids(spark)) == 1, "the other executor to go")
            assert {ending_of(cluster, it).cause for it in others} == {"idle"}
            assert ray.get(made)[-1] == (1 << 20) - 1

            del made
            cluster.scale(0)
            wait_for(cluster, lambda: not executor_ids(spark), "Spark to let its executors go")


def test_a_platform_that_follows_sparks_queue_is_shown_the_workers_that_wait(site):
    with (
        databricks_runtime() as runtime,
        application(site, runtime.conf | AUTOSCALING, executors=2) as spark,
    ):
        # The test is Databricks' autoscaler: it takes a machine away, and gives one for a queue.
        context = spark.sparkContext._jsc.sc()
        context.killExecutor(max(executor_ids(spark)))
        wait_until(lambda: len(context.statusTracker().getExecutorInfos()) == 2, "one to go")
        with small_cluster(spark, reserve_for_spark=1) as cluster:
            assert [(it.min_workers, it.max_workers) for it in cluster.plan.groups.values()] == [
                (1, 5)
            ]
            gang = ray.util.placement_group([{"CPU": 1}] * 3)
            wait_for(
                cluster,
                lambda: workers(cluster, "queued") and len(workers(cluster)) == 2,
                "a queue",
            )
            context.requestExecutors(2)  # in all, since the kill left it asking for none
            assert gang.wait(90)


def test_wide_gpu_workers_on_two_hosts_take_turns_with_spark_and_return_to_their_own(site):
    with (
        application(site, GPUS, executors=2) as spark,
        small_cluster(spark, cpus=None) as cluster,
    ):
        nodes = settle(cluster, 2)
        made = [run_on(it, lambda: np.arange(1 << 20), max_retries=0) for it in nodes]
        ray.wait(made, num_returns=2, fetch_local=False)

        def host(_):
            time.sleep(0.3)
            return socket.gethostname()

        for node, other in (nodes, nodes[::-1]):
            assert len(set(spark.sparkContext.parallelize(range(8), 8).map(host).collect())) == 2
            # While one worker has a task, Spark's queue gets the other host and no more.
            busy = run_on(node, lambda: time.sleep(600))
            wait_for(cluster, lambda: cluster.status().resources["CPU"].used, "the task")
            hosts = spark.sparkContext.parallelize(range(6), 6).map(host).collect()
            assert set(hosts) == {other.host}
            assert ray.available_resources()["GPU"] == 2, "the parked worker's are out of use"
            ray.cancel(busy, force=True)
            assert visible_devices(other) in GPU_ADDRESSES[other.host]
        assert [ray.get(it)[-1] for it in made] == [(1 << 20) - 1] * 2
        assert not cluster.status().ended_nodes


def test_under_dynamic_allocation_a_wide_gpu_worker_does_not_wait_for_idle_executors(site):
    conf = {
        **DYNAMIC,
        **GPUS,
        "spark.dynamicAllocation.initialExecutors": "2",
        "spark.dynamicAllocation.executorIdleTimeout": "1h",
    }
    with (
        application(site, conf, executors=2) as spark,
        small_cluster(spark, cpus=2, gpus=2, max_workers=1, startup_timeout=90) as cluster,
    ):
        (node,) = workers(cluster)
        assert visible_devices(node) in GPU_ADDRESSES[node.host]


def test_a_speculative_copy_starts_no_second_raylet(site):
    conf = {
        "spark.driver.bindAddress": "0.0.0.0",
        "spark.speculation": "true",
        "spark.speculation.task.duration.threshold": "3s",
    }
    with application(site, conf, executors=2) as spark:
        with pytest.raises(ConfigError, match=r"executor on host-\w+ cannot reach this process"):
            start_cluster(spark, head_host="127.0.0.1")
        with small_cluster(spark, max_workers=1) as cluster:
            assert cluster.job_server_url.startswith(f"http://{site.driver_address}:")
            wait_for(cluster, lambda: cluster.status().slots.held_by_ray == 2, "Spark's copy")
            assert sum(len(host.processes("/code supervisor")) for host in site.hosts) == 1
            assert len(ray.nodes()) == 2


def test_gpu_workers_share_objects_across_hosts_and_a_cut_off_one_is_replaced(site, monkeypatch):
    monkeypatch.setenv("RAY_health_check_timeout_ms", "2000")
    impatient = {
        "spark.executor.heartbeatInterval": "1s",
        "spark.network.timeout": "12s",
        "spark.network.timeoutInterval": "1s",
    }
    with (
        application(site, GPUS | impatient, executors=2) as spark,
        small_cluster(spark, gpus=1, max_workers=3) as cluster,
    ):
        nodes = settle(cluster, 3)
        lone, crowded = sorted(site.hosts, key=lambda it: sum(n.host == it.name for n in nodes))
        (stays,) = [node for node in nodes if node.host == lone.name]
        goes = [node for node in nodes if node is not stays]
        assert sorted(map(visible_devices, goes)) == GPU_ADDRESSES[crowded.name]
        assert visible_devices(stays) in GPU_ADDRESSES[lone.name]

        made = run_on(goes[0], lambda: np.arange(1 << 20))
        assert ray.get(run_on(stays, lambda array: int(array[-1]), made)) == (1 << 20) - 1

        # Listed now, since the third worker's replacement starts there once the host is back.
        stranded = crowded.processes("/ros-")
        assert len(running(stranded, "/code supervisor")) == 2
        crowded.cut_off()
        try:
            causes = {ending_of(cluster, node).cause for node in goes}
            assert causes <= {"contact lost", "executor lost"}
            cluster.wait_for_workers(2, timeout=90)
            assert {node.host for node in workers(cluster)} == {lone.name}
            assert len(events(cluster, "failed")) == 2
        finally:
            crowded.reconnect()
        wait_until(lambda: not alive(stranded), "its nodes to leave by themselves")
