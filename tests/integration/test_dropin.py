"""The functions of `ray.util.spark`, and the platforms that they run on."""

import logging
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import pytest
import ray

from ray_on_spark import (
    MAX_NUM_WORKER_NODES,
    ConfigError,
    StartupError,
    active_cluster,
    plan_cluster,
    setup_global_ray_cluster,
    setup_ray_cluster,
    shutdown_ray_cluster,
)
from ray_on_spark.driver import global_cluster
from tests.support.clusters import Latch, small_cluster, wait_for, workers
from tests.support.databricks import CLUSTER_ID, SCHEDULER, databricks_runtime
from tests.support.leaks import nothing_left
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

NO_DASHBOARD = {"include_dashboard": False}


class Hook:
    calls: ClassVar = []

    def __init__(self, is_global):
        self.calls.append(("made", is_global))

    def custom_environment_variables(self):
        return {"FROM_HOOK": "yes"}

    def on_spark_job_created(self, job_group_id):
        self.calls.append(("job", job_group_id))

    def on_cluster_created(self, cluster):
        self.calls.append(("cluster", cluster.address, cluster.max_worker_nodes))

    def on_ray_dashboard_created(self, port):
        socket.create_connection(("127.0.0.1", port)).close()
        self.calls.append("dashboard")


@pytest.fixture(scope="module")
def spark():
    with spark_session("local-cluster[1,2,1024]", SCHEDULER, executors=1) as session:
        yield session


@pytest.fixture(autouse=True)
def clean(spark):
    with nothing_left(spark):
        yield
        shutdown_ray_cluster()


def answer_from_a_spark_task(spark, client_address, home):
    """The task has a HOME of its own, so it finds no token file."""

    def ask_ray(frames):
        import os

        os.environ["HOME"] = str(home)
        with ray.init(client_address):
            for frame in frames:
                yield frame + ray.get(ray.remote(lambda: 42).remote())

    return spark.range(0, 1, 1, 1).mapInPandas(ask_ray, "id long").first().id


def test_the_maximum_fills_spark_calls_the_hook_and_lets_spark_tasks_connect(
    spark, monkeypatch, tmp_path
):
    monkeypatch.setenv("RAY_ON_SPARK_START_HOOK", f"{__name__}.Hook")
    with pytest.warns(DeprecationWarning, match="use object_store_memory_worker_node"):
        address, client_address = setup_ray_cluster(
            max_worker_nodes=MAX_NUM_WORKER_NODES,
            object_store_memory_per_node=100 << 20,
            num_cpus_head_node=1,
            worker_node_options={"resources": {"disk": 2}},
        )
    cluster = active_cluster()
    (node,) = workers(cluster)
    assert ray.init().address_info["address"] == address
    assert client_address == cluster.client_address
    assert (ray.cluster_resources()["CPU"], cluster.status().slots.free) == (3, 0)
    read = ray.remote(resources={"disk": 2})(lambda: __import__("os").environ["FROM_HOOK"])
    assert ray.get(read.remote()) == "yes"
    assert Hook.calls == [
        ("made", False),
        ("job", node.spark_job_group_id),
        ("cluster", address, 1),
        "dashboard",
    ]
    with pytest.raises(StartupError, match="already has the Ray cluster"):
        setup_ray_cluster(max_worker_nodes=1)

    assert answer_from_a_spark_task(spark, client_address, tmp_path) == 42
    token = Path("~/.ray/auth_token").expanduser().read_text()
    assert token not in str([spark.sparkContext.getConf().getAll(), spark.sql("set").collect()])
    shutdown_ray_cluster()
    assert token not in spark.sparkContext.environment.values()


def test_with_too_few_slots_it_warns_and_goes_on(spark, monkeypatch, caplog):
    monkeypatch.setenv("RAY_ON_SPARK_STARTUP_TIMEOUT", "1h")  # so only a full Spark ends the wait
    setup_ray_cluster(max_worker_nodes=2, num_cpus_worker_node=2, head_node_options=NO_DASHBOARD)
    assert len(workers(active_cluster())) == 1
    assert "1 of 2 Ray workers were running" in caplog.text
    assert "Lower min_workers" in caplog.text
    profiles = spark.sparkContext._jsc.sc().statusStore().resourceProfileInfo()
    assert profiles.size() == 2, "the default profile, and one for every worker of this shape"


def test_strict_mode_refuses_small_workers():
    with pytest.raises(ConfigError, match="strict_mode asks for 4 CPUs"):
        setup_ray_cluster(max_worker_nodes=1, strict_mode=True)


def test_a_global_cluster_blocks_is_alone_on_its_host_and_is_found_from_anywhere():
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(
            setup_global_ray_cluster,
            max_worker_nodes=1,
            min_worker_nodes=0,
            head_node_options=NO_DASHBOARD,
        )
        try:
            wait_until(lambda: active_cluster() or (blocked.done() and blocked.result()), "it")
            script = "import ray; print(ray.init().address_info['address'])"
            command = ["env", "-u", "RAY_ADDRESS", sys.executable, "-c", script]
            assert subprocess.check_output(command, text=True).strip() == active_cluster().address
            assert active_cluster().client_address.endswith(":10001")
            with (
                pytest.raises(ConfigError, match="already has a global"),
                global_cluster.global_lock(),
            ):
                pass
            assert not blocked.done()
        finally:
            shutdown_ray_cluster()
        assert blocked.result() is None
    with global_cluster.global_lock():
        pass


@pytest.mark.slow
def test_on_a_stand_in_databricks_ray_work_defers_the_auto_shutdown(
    spark, monkeypatch, tmp_path, caplog
):
    with databricks_runtime() as runtime, monkeypatch.context() as patch:
        for key, value in (runtime.conf | {"spark.databricks.preemption.enabled": "true"}).items():
            if spark.conf.get(key, None) != value:  # Spark refuses to set its own at run time
                spark.conf.set(key, value)
        patch.setenv("DATABRICKS_RAY_ON_SPARK_AUTOSHUTDOWN_MINUTES", "0.05")
        caplog.set_level(logging.INFO, "ray_on_spark")
        assert "preemption.enabled" in str(plan_cluster(spark, lend_to_spark=False))
        with small_cluster(spark, max_workers=1, lend_to_spark=False) as cluster:
            (node,), latch = workers(cluster), Latch(tmp_path)
            assert caplog.text.count("preemption.enabled") == 1
            assert runtime.background_job_groups == [node.spark_job_group_id]
            assert f"/{CLUSTER_ID}/" in cluster.status_page_link
            assert len(list((runtime.local_disk / "tmp").glob("ros-*"))) == 2

            work = latch.task()
            wait_for(cluster, latch.nodes, "the task to start")
            wait_for(cluster, lambda: cluster.status().resources["CPU"].used, "Ray to report it")
            runtime.idle_seconds = 3600
            time.sleep(5)
            assert not cluster.is_shutdown
            latch.open()
            ray.get(work)
            wait_until(lambda: cluster.is_shutdown, "the cluster to close")
        assert "Neither the notebook nor Ray was used" in caplog.text
