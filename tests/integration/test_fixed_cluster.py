"""One fixed-size cluster, on executors that have Ray but not this package."""

import importlib.util
import os
import re
import signal
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
import requests
from py4j.clientserver import ClientServerConnection
from ray.util.placement_group import placement_group, placement_group_table

import ray_on_spark
from ray_on_spark.driver.active import active_runtime
from tests.support.clusters import (
    events,
    head_folder,
    job_server_client,
    node_id_task,
    processes_of,
    raylet_of,
    settle,
    small_cluster,
    supervisor_of,
    wait_for,
    workers,
)
from tests.support.leaks import active_job_groups, ray_processes
from tests.support.processes import alive, named
from tests.support.pythons import python_without
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

CREDENTIAL = "forwarded-credential-5f0c1a52"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fixed")


@pytest.fixture(scope="module")
def spark(folder):
    (folder / "spark-events").mkdir()
    conf = {
        "spark.eventLog.enabled": "true",
        "spark.eventLog.compress": "false",
        "spark.eventLog.dir": str(folder / "spark-events"),
    }
    python = python_without(folder, "ray_on_spark")
    with spark_session("local-cluster[2,1,1024]", conf, 2, python) as session:
        find = session.sparkContext.parallelize(["ray_on_spark"], 1).map(importlib.util.find_spec)
        assert find.collect() == [None]
        (folder / "added_module.py").write_text("ANSWER = 42\n")
        session.sparkContext.addPyFile(str(folder / "added_module.py"))
        yield session


@pytest.fixture(scope="module")
def cluster(spark, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FORWARDED", CREDENTIAL)
        with small_cluster(
            spark,
            name="fixed",
            max_workers=2,
            memory="300m",
            dashboard=True,
            env={"GREETING": "hello", "FORWARDED": None},
            worker_node_options={"node_name": "named-by-option"},
            event_log=folder / "events.jsonl",
        ) as started:
            yield started


def test_tasks_run_on_workers_that_spark_tasks_hold(spark, cluster):
    nodes = workers(cluster)
    assert ray.get(node_id_task().remote()) in {node.ray_node_id for node in nodes}
    assert active_job_groups(spark) == {node.spark_job_group_id for node in nodes}
    assert ray.cluster_resources()["CPU"] == len(nodes) == 2
    assert ray_on_spark.active_cluster() is cluster


def test_a_node_has_its_own_process_group_in_its_parents_session(cluster):
    for node in cluster.status().nodes:
        supervisor = supervisor_of(node.node_id)
        assert os.getpgid(supervisor.pid) == supervisor.pid
        assert os.getsid(raylet_of(node.node_id).pid) == os.getsid(supervisor.ppid())


def test_the_sizes_and_options_given_are_honoured(cluster):
    nodes = [node for node in ray.nodes() if "CPU" in node["Resources"]]
    shapes = {
        (it["NodeName"], it["Resources"]["memory"], it["Resources"]["object_store_memory"])
        for it in nodes
    }
    assert shapes == {("named-by-option", 300 << 20, 100 << 20)}


def test_a_placement_group_spans_both_workers(cluster):
    group = placement_group([{"CPU": 1}] * 2, strategy="STRICT_SPREAD")
    assert group.wait(60)
    assert len(set(placement_group_table(group)["bundles_to_node_id"].values())) == 2
    ray.util.remove_placement_group(group)


def test_tasks_see_added_modules_and_env_but_not_sparks_task_variables(cluster):
    def look():
        import added_module

        return added_module.ANSWER, dict(os.environ)

    answer, env = ray.get(ray.remote(look).remote())
    assert answer == 42
    assert (env["GREETING"], env["FORWARDED"]) == ("hello", CREDENTIAL)
    assert not {"PYTHONHASHSEED", "PYTHON_WORKER_FACTORY_SECRET"} & env.keys()


def test_what_a_task_prints_reaches_the_driver_and_runtime_envs_work(cluster, capfd):
    speak = ray.remote(runtime_env={"env_vars": {"WORD": "echo-7"}})(
        lambda: print(os.environ["WORD"])
    )
    ray.get(speak.remote())
    wait_for(cluster, lambda: "echo-7" in capfd.readouterr().out, "the task's output")


def test_a_workers_job_has_a_description_for_the_spark_ui(spark, cluster):
    context, node = spark.sparkContext, workers(cluster)[0]
    (job,) = context.statusTracker().getJobIdsForGroup(node.spark_job_group_id)
    description = context._jsc.sc().statusStore().job(job).description().get()
    assert description.startswith(f"Ray worker {node.node_id} (1 CPU) of cluster fixed.")


@pytest.mark.skipif(
    not hasattr(ClientServerConnection, "shutdown_socket"), reason="this Py4J ends no call"
)
def test_interrupting_a_call_to_the_jvm_ends_that_call_and_no_other(spark, cluster):
    threads = spark.sparkContext._jvm.Thread

    def jvm_thread_id():
        return threads.currentThread().getId()

    def interrupt(sleeper):
        wait_until(lambda: sleeper.getState().name() == "TIMED_WAITING", "the call to begin")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    nodes = [it.node_id for it in workers(cluster)]
    # As in a notebook, where PySpark's handler does not cancel every job.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as other:
            before = other.submit(jvm_thread_id).result()  # which holds that thread's job group
            for _ in range(10):
                sleeper = threads.currentThread()
                other.submit(interrupt, sleeper)
                with pytest.raises(KeyboardInterrupt):
                    threads.sleep(60_000)
                sleeper.join(30_000)
                assert not sleeper.isAlive()
                assert other.submit(jvm_thread_id).result() == before
    finally:
        signal.signal(signal.SIGINT, handler)
    assert [it.node_id for it in workers(cluster)] == nodes


def test_rays_own_tools_work(cluster):
    command = [sys.executable, "-m", "ray.scripts.scripts", "status"]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "2 worker" in text
    link, token = cluster.dashboard_link, Path("~/.ray/auth_token").expanduser().read_text()
    headers = {"Authorization": f"Bearer {token}"}
    assert "autoscaler_" in requests.get(cluster.autoscaler_metrics_url, headers=headers).text

    assert link.startswith("http://127.0.0.1:")
    assert requests.get(f"{link}/nodes?view=summary").status_code == 401

    def nodes_shown():
        return requests.get(f"{link}/nodes?view=summary", headers=headers).json()["data"]["summary"]

    wait_for(cluster, lambda: len(nodes_shown()) == 3, "the dashboard to show every node")


def test_with_usage_statistics_off_the_dashboard_has_nowhere_to_call(cluster):
    assert cluster.dashboard_link
    (dashboard,) = alive(processes_of("head", "dashboard.py"), psutil.Process.children)
    env = dashboard.children()[0].environ()  # the system shows a forked process's first one
    assert env["HOME"] == env["RAY_ON_SPARK_NODE_FOLDER"]
    assert Path(env["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
    assert env["RAY_USAGE_STATS_REPORT_URL"].startswith("http://127.0.0.1:")


def test_the_dashboard_listens_on_loopback_only(cluster):
    port = int(cluster.dashboard_link.rpartition(":")[2])
    listening = [it.laddr for it in psutil.net_connections("tcp") if it.status == "LISTEN"]
    assert {it.ip for it in listening if it.port == port} == {"127.0.0.1"}


def test_the_client_address_takes_work(cluster):
    script = (
        "import ray, sys; ray.init(sys.argv[1]); print(ray.get(ray.remote(lambda: 7).remote()))"
    )
    command = [sys.executable, "-c", f"{script}; input()", cluster.client_address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        assert b"7\n" in iter(client.stdout.readline, b"")
        (session,) = processes_of("head", "--mode=specific-server")
        assert session.environ()["GRPC_ENABLE_FORK_SUPPORT"] == "0", "or some clients are refused"
        client.communicate(b"\n")


def test_logs_come_from_the_head_and_every_worker(cluster):
    logs = cluster.get_logs()
    assert {"head", "gcs", "autoscaler"} <= logs.keys()
    assert all("raylet.out" in logs[node.node_id] for node in workers(cluster))


def test_no_secret_is_shown_or_logged_and_files_are_owner_only(spark, cluster, folder):
    token = Path("~/.ray/auth_token").expanduser().read_text()
    raylets = named(ray_processes(), "raylet")
    node_folders = {Path(it.environ()["RAY_ON_SPARK_NODE_FOLDER"]) for it in raylets}
    files = [folder / "events.jsonl", *(folder / "spark-events").rglob("*")]
    for place in node_folders:
        assert stat.S_IMODE(place.stat().st_mode) == 0o700
        files += [*place.glob("*.log"), *place.glob("autoscaler.json")]
        files += (place / "ray" / "session_latest" / "logs").rglob("*")
    shown = [
        *(path.read_text(errors="replace") for path in files if path.is_file()),
        *(str(it.info["cmdline"]) for it in psutil.process_iter(["cmdline"])),
        str(spark.sparkContext.getConf().getAll()),
        str(cluster.status().to_dict()),
        repr([cluster, cluster.plan, cluster.events(), active_runtime().config]),
    ]
    assert len(node_folders) == 3
    assert stat.S_IMODE((folder / "events.jsonl").stat().st_mode) == 0o600
    for secret in (token, head_folder(cluster).secret.read_text(), CREDENTIAL):
        assert not [text[:200] for text in shown if secret in text]


def test_every_route_of_the_job_server_makes_a_real_round_trip(spark, cluster):
    client = job_server_client(cluster)
    assert requests.post(f"{cluster.job_server_url}/query_nodes").status_code == 401
    old = client.query_nodes()[0]
    assert client.query_task_status(old.spark_job_group_id) == "running"

    # Spark has no slot for a third node, so that stays pending until another node ends.
    cluster.adapt(minimum=3, maximum=4)
    wait_for(cluster, lambda: workers(cluster, "queued"), "the autoscaler's third node")
    (extra,) = client.create_node("worker", 1, "asked twice")
    assert client.create_node("worker", 1, "asked twice") == [extra]
    assert client.query_task_status(extra.spark_job_group_id) == "pending"
    for node in (extra, old, old):
        client.terminate_node(node.node_id)
    cluster.scale(2)

    assert old.node_id not in {node.node_id for node in settle(cluster, 2)}
    assert client.query_task_status(old.spark_job_group_id) == "terminated"
    assert old.spark_job_group_id not in active_job_groups(spark)
    assert processes_of(old.node_id) == events(cluster, "failed") == []


def test_parts_that_the_work_can_do_without_are_named_when_they_are_killed(cluster):
    """This test comes last, because it leaves the cluster without them."""
    parts = {
        "log monitor": "log_monitor.py",
        "client server": "--mode=proxy",
        "dashboard": "dashboard/dashboard.py",
    }
    assert cluster.dashboard_link and cluster.client_address
    for part, program in parts.items():
        processes_of("head", program)[0].kill()
        told = f"head: Its {part} does not work.*killed by signal 9"
        wait_for(cluster, lambda told=told: re.search(told, str(cluster.status())), told)
    wait_for(cluster, lambda: len(events(cluster, "degraded")) == 3, "a warning of each")
    assert ray.get(ray.remote(lambda: 42).remote(), timeout=90) == 42
