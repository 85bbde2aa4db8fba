"""Starting and ending clusters in one process: cleanly, in hostile settings, and on bad input."""

import contextlib
import gc
import io
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
import requests

from ray_on_spark import (
    ClusterClosedError,
    ConfigError,
    StartupError,
    active_cluster,
    attach,
    plan_cluster,
    start_cluster,
)
from ray_on_spark.driver.records import find_records
from tests.support.breaking import CAUSE, breaking
from tests.support.clusters import (
    SMALL,
    Latch,
    events,
    processes_of,
    small_cluster,
    supervisor_of,
    wait_for,
    workers,
)
from tests.support.leaks import active_job_groups, nothing_left, ray_processes
from tests.support.processes import named, send
from tests.support.waiting import wait_until


def answer():
    return ray.get(ray.remote(lambda: 42).remote(), timeout=90)


@pytest.mark.slow
def test_three_cycles_grow_no_threads_sockets_or_processes(spark):
    def counts():
        gc.collect()
        this = psutil.Process()
        return threading.active_count(), this.num_fds(), len(this.children(recursive=True))

    seen = []
    for _ in range(3):
        with small_cluster(spark, max_workers=1) as cluster:
            assert answer() == 42
        assert not ray.is_initialized()
        seen.append(counts())
    assert all(last <= first for first, last in zip(seen[0], seen[-1], strict=True)), seen

    cluster.close()
    assert (active_cluster(), cluster.status().state) == (None, "closed")
    with pytest.raises(ClusterClosedError, match="was closed"):
        cluster.scale(1)


def test_running_tasks_end_before_ray_is_disconnected(spark, monkeypatch, tmp_path):
    def shutdown(real=ray.shutdown):
        cpus_at_disconnect.append(ray.cluster_resources().get("CPU", 0))
        real()

    cpus_at_disconnect, latch = [], Latch(tmp_path)
    monkeypatch.setattr(ray, "shutdown", shutdown)
    with small_cluster(spark, max_workers=1) as cluster:
        _unfinished = [latch.task() for _ in range(3)]
        wait_for(cluster, latch.nodes, "a task to start")
        wait_for(cluster, lambda: cluster.status().resources["CPU"].used, "Ray to report it")
    assert cpus_at_disconnect == [0]


def test_it_works_whatever_the_host_does_to_streams_variables_and_paths(
    spark, monkeypatch, tmp_path
):
    closed = io.StringIO()
    closed.close()
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setenv("LC_ALL", "C")
    deep = tmp_path / ("très long " * 12).strip()

    with nothing_left(spark):
        with monkeypatch.context() as streams:
            streams.setattr(sys, "stdout", None)
            streams.setattr(sys, "stderr", closed)
            settings = {"min_workers": 0, "max_workers": 1, "temp_root": deep, "progress": True}
            cluster = start_cluster(spark, **SMALL | settings)
        with cluster:
            ray.init()
            assert answer() == 42
            assert len(list(deep.iterdir())) == 2
    assert list(deep.iterdir()) == []
    assert os.environ["RAY_ADDRESS"] == "127.0.0.1:9"


def test_ctrl_c_during_start_up_rolls_everything_back(spark):
    def interrupt():
        # Any one of the three may be the one that gets no slot.
        wait_until(lambda: processes_of("worker-1") or processes_of("worker-2"), "a worker to boot")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with nothing_left(spark), pytest.raises(KeyboardInterrupt):
        start_cluster(spark, max_workers=3, **SMALL)  # more than fit, so it cannot finish first
    assert active_cluster() is None


def test_a_worker_is_launched_though_sparks_python_daemon_stops_just_then(spark):
    """Spark restarts the daemon if a task is cancelled as it begins, as happens on Ctrl-C."""

    def hang_up():
        agent = wait_until(lambda: processes_of("worker-1", "/code agent"), "its node agent")[0]
        task = agent.parent()
        send(signal.SIGHUP, [it for it in (agent, task) if os.getpgid(it.pid) == task.ppid()])
        return agent

    with nothing_left(spark), ThreadPoolExecutor() as pool:
        agent = pool.submit(hang_up)
        with small_cluster(spark, max_workers=1) as cluster:
            assert supervisor_of("worker-1").parent() == agent.result()
            assert not cluster.status().ended_nodes


def test_when_the_gcs_dies_the_slots_go_back_and_this_process_lives_on(spark):
    with small_cluster(spark, max_workers=1) as cluster:
        assert answer() == 42  # by now, ray.init has no call to the GCS under way
        (gcs,) = named(processes_of("head"), "gcs_server")
        gcs.kill()
        wait_until(lambda: not active_job_groups(spark), "the slots to go back", timeout=10)
        status = cluster.status()
        assert status.state == "failed"
        assert "Its GCS was killed by signal 9" in status.failure
        with pytest.raises(ClusterClosedError, match="GCS"):
            cluster.wait_for_workers(1)
    assert not ray.is_initialized()


def test_after_a_failure_no_local_ray_takes_the_clusters_place(spark):
    with small_cluster(spark, connect=False, min_workers=0, max_workers=1) as cluster:
        supervisor_of("head").terminate()
        wait_until(lambda: "RAY_ADDRESS" not in os.environ, "the cluster to close")
        for call in (ray.init, answer):
            with pytest.raises(ClusterClosedError, match="supervisor was sent SIGTERM"):
                call()
        assert cluster.status().state == "failed"


def test_parts_that_the_work_can_do_without_are_named_with_their_errors(spark, tmp_path):
    parts = {
        "dashboard": ("head", "dashboard/dashboard.py", "ray"),
        "client server": ("head", "client/server/__main__.py", "ray"),
        "log monitor": ("head", "log_monitor.py", "ray"),
        "autoscaler": ("head", "/monitor.py", "ray"),
    }
    env = breaking(tmp_path, *parts.values())
    with small_cluster(spark, max_workers=1, dashboard=True, env=env) as cluster:
        processes_of("worker-1", "/code boot")[0].kill()  # the worker's log monitor
        with pytest.raises(requests.ConnectionError):  # its first caller is not left waiting
            requests.get(cluster.status().dashboard_link, timeout=90)
        wait_for(cluster, lambda: len(events(cluster, "degraded")) >= 5, "a warning of each")
        status = str(cluster.status())
        assert "worker-1: Its log monitor died" in status
        for part in parts:
            assert re.search(f"head: Its {part} does not work.*{CAUSE}", status), status
        assert CAUSE in cluster.get_logs()["autoscaler"]
        assert CAUSE in events(cluster, "autoscaler_restarted")[0].message
        assert (cluster.dashboard_link, answer()) == (None, 42)
        with pytest.raises(StartupError, match=CAUSE):
            _ = cluster.client_address


def agents_have_started(session):
    # The dashboard agent's port file is no sign: the node writes it before the agent runs.
    log = session / "logs" / "dashboard_agent.log"
    is_serving = log.exists() and "Monitor events logs" in log.read_text()
    return is_serving and any(session.glob("runtime_env_agent_port_*"))


@pytest.mark.slow
def test_it_goes_on_when_a_temp_file_cleaner_empties_its_folders(spark, tmp_path):
    with small_cluster(spark, connect=False, max_workers=1, temp_root=tmp_path) as cluster:
        folders = list(tmp_path.iterdir())
        # A cleaner deletes only old files, so let every node finish starting.
        assert cluster.client_address
        sessions = [folder / "ray" / "session_latest" for folder in folders]
        wait_until(lambda: all(map(agents_have_started, sessions)), "each node's agents")
        needed = [it for session in sessions for it in session.glob("sockets/*")]
        files = [it for session in sessions for it in session.glob("*_port_*")] + needed
        wait_until(lambda: all(it.stat().st_mtime < time.time() - 2 for it in files), "old age")
        for path in sorted(tmp_path.glob("*/**/*"), reverse=True):
            with contextlib.suppress(OSError):  # a folder may have something new in it
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        for folder in folders:
            Path("/tmp", folder.name).unlink()
        wait_until(lambda: all(it.exists() for it in needed), lambda: f"each of {needed}")
        wait_until(find_records, "the cluster's record")
        ray.init()
        assert answer() == 42
        spark.sparkContext.cancelAllJobs()  # a new task must find the worker's node agent
        wait_until(lambda: "returning" in [it.kind for it in cluster.events()], "its slot")
        attach().scale(2)
        cluster.wait_for_workers(2, timeout=60)
        assert not cluster.status().ended_nodes


def test_a_minimum_that_spark_cannot_meet_raises_with_the_counts(spark, caplog):
    told = r"(?s)of 3 Ray workers were running after 12 s.*1 queued: waiting for 1 Spark slot"
    with nothing_left(spark), pytest.raises(StartupError, match=told):
        start_cluster(spark, max_workers=3, startup_timeout=12, **SMALL)
    warnings = [it.message for it in caplog.records if it.levelno == logging.WARNING]
    assert "The minimum workers need 3 slots, and Spark has 2" in warnings[0]


@pytest.mark.parametrize(
    ("settings", "error", "told"),
    [
        ({"cpus": 3}, ConfigError, r"needs 3 CPUs, but an executor has 2.*local\[3\]"),
        (
            {"worker_node_options": {"node_nam": "x"}},
            ConfigError,
            "worker_node_options: `ray start` has no option 'node_nam'. Did you mean 'node_name'",
        ),
        ({"collect_log_to_path": "/proc/logs"}, ConfigError, "cannot write to /proc/logs"),
        ({"temp_root": "/proc/ray"}, StartupError, "Pass temp_root="),
        (
            {"worker_node_options": {"plasma_directory": "/nonexistent"}},
            StartupError,
            r"(?s)worker-1 on \S+ failed \(launch failed\).*/nonexistent.*launch.log",
        ),
    ],
    ids=["too wide", "misspelt option", "log path", "temp root", "worker fails"],
)
def test_a_failed_start_gives_the_cause_and_leaves_nothing(spark, settings, error, told):
    with nothing_left(spark), pytest.raises(error, match=told):
        start_cluster(spark, max_workers=1, **SMALL | settings)


def test_a_full_disk_is_one_clear_error(spark, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16k", "full", tmp_path]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        with nothing_left(spark), pytest.raises(StartupError, match=r"No space left.*temp_root="):
            start_cluster(spark, max_workers=1, temp_root=tmp_path, **SMALL)
        assert list(tmp_path.iterdir()) == []
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_another_python_on_executors_is_refused(spark, monkeypatch):
    monkeypatch.setattr(spark.sparkContext, "pythonVer", "3.2")  # what Spark compares
    with pytest.raises(ConfigError, match=r"Python differ.*3\.2"):
        start_cluster(spark)


def test_a_plan_starts_no_ray_and_no_arguments_fill_spark(spark):
    before = ray_processes()
    plan = plan_cluster(spark)
    assert ray_processes() == before
    assert "worker: 2 x (1 CPU," in str(plan)
    with nothing_left(spark), start_cluster(dashboard=False) as cluster:
        assert len(workers(cluster)) == 2
