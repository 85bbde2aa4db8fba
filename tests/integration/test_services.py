"""Ray's services share one import of Ray, and the dashboard waits for its first caller."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import requests
from ray.experimental.internal_kv import _internal_kv_get
from ray.util.state import list_cluster_events

from ray_on_spark.node.ray_compat.installation import release
from tests.support.clusters import (
    assert_no_events,
    head_folder,
    lose,
    processes_of,
    raylet_of,
    settle,
    small_cluster,
    wait_for,
    workers,
)
from tests.support.processes import alive, is_fork_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux preforks")

IS_LAZY = release() >= (2, 47)
# Ray 2.37 and 2.47 give their agents no titles of their own.
AGENT_TITLE = re.compile(r"ray::(Dashboard|RuntimeEnv)Agent|ray/\S*(agent|agent/main)\.py$")


def agents_of(node_id):
    found = alive(processes_of(node_id), lambda it: AGENT_TITLE.match(it.cmdline()[0]))
    return found if len(found) == 2 else None


def dashboards():
    return processes_of("head", "dashboard/dashboard.py")


def in_a_runtime_env():
    task = ray.remote(runtime_env={"env_vars": {"ANSWER": "42"}})(lambda: os.environ["ANSWER"])
    return ray.get(task.remote(), timeout=90)


def token_header():
    return {"Authorization": f"Bearer {Path('~/.ray/auth_token').expanduser().read_text().strip()}"}


class TestOneClusterInOrder:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, spark):
        with small_cluster(spark, min_workers=0, max_workers=1, dashboard=True) as started:
            yield started

    def test_every_python_service_is_a_fork_of_the_boot_process(self, cluster):
        assert in_a_runtime_env() == "42"
        assert cluster.client_address
        for node_id in ("head", workers(cluster)[0].node_id):
            (boot,) = processes_of(node_id, "/code boot")
            for agent in wait_for(cluster, lambda it=node_id: agents_of(it), "the agents"):
                assert is_fork_of(agent, boot) and agent.parent() == raylet_of(node_id)
        (boot,) = processes_of("head", "/code boot")
        for title in ("log_monitor.py", "autoscaler.monitor", "--mode=proxy"):
            (service,) = wait_for(cluster, lambda it=title: processes_of("head", it), title)
            assert is_fork_of(service, boot), title
        assert not is_fork_of(raylet_of("head"), boot)

    def test_the_metrics_describe_the_raylet_and_the_agents_themselves(self, cluster):
        (head,) = [it for it in ray.nodes() if "node:__internal_head__" in it["Resources"]]
        url = f"http://{head['NodeManagerAddress']}:{head['MetricsExportPort']}/metrics"
        wanted = ["raylet", "agent"] + ["ray::RuntimeEnvAgent"] * (release() >= (2, 61))

        def has_all():
            try:
                text = requests.get(url, headers=token_header(), timeout=60).text
            except requests.ConnectionError:
                return False
            return all(f'Component="{it}"' in text for it in wanted)

        wait_for(cluster, has_all, f"metrics of {wanted}")

    def test_a_worker_that_is_retired_reports_no_crash(self, cluster):
        errors = ray._raylet.GcsErrorSubscriber(address=cluster.address)
        errors.subscribe()
        cluster.scale(1)
        (node,) = settle(cluster, 1)
        wait_for(cluster, lambda: agents_of(node.node_id), "its agents")
        cluster.scale(0)
        settle(cluster, 0)
        reported = list(iter(lambda: errors.poll(timeout=1)[1], None))
        errors.close()
        # The GCS sends this one at random, with no task at all: see `ray_compat/autoscaler.py`.
        assert [it for it in reported if it["type"] != "infeasible_resource_requests"] == []
        assert_no_events(cluster, "failed", "degraded")

    @pytest.mark.skipif(not IS_LAZY, reason="this Ray's dashboard starts unasked")
    def test_the_dashboard_has_waited_and_its_first_caller_is_a_job(self, cluster):
        logs = head_folder(cluster).ray_logs
        assert not dashboards()
        assert "Traceback" not in (logs / "dashboard_agent.log").read_text()
        submit = [str(Path(sys.executable).with_name("ray")), "job", "submit", "--"]
        submit += [sys.executable, "-c", "print(6 * 7000)"]
        done = subprocess.run(submit, capture_output=True, text=True, timeout=180)
        assert "\n42000\n" in done.stdout, done.stdout + done.stderr
        (boot,) = processes_of("head", "/code boot")
        assert any(is_fork_of(it, boot) for it in dashboards())


@pytest.mark.skipif(not IS_LAZY, reason="this Ray's dashboard starts unasked")
def test_a_first_caller_without_a_secret_is_refused_by_the_dashboard_itself(spark):
    with small_cluster(spark, False, min_workers=0, max_workers=1, dashboard=True) as cluster:
        port = cluster.status().dashboard_link.split("/")[2]
        url, browser = f"http://{port}/api/jobs/", {"User-Agent": "Mozilla/5.0"}
        assert not dashboards()
        assert requests.get(url, headers=browser, timeout=120).status_code == 401
        assert requests.get(url, headers=token_header(), timeout=120).json() == []


@pytest.mark.skipif(not IS_LAZY, reason="this Ray's dashboard starts unasked")
def test_an_event_from_before_the_dashboards_first_use_is_kept(spark):
    with small_cluster(spark, max_workers=1, dashboard=True, dashboard_host="localhost") as cluster:
        address = _internal_kv_get("dashboard", namespace="dashboard")
        assert address.startswith(b"localhost:"), "where it listens, whatever the head's address"
        (node,) = workers(cluster)
        lose(cluster, [node])
        if release() >= (2, 61):
            wait_for(cluster, dashboards, "the dashboard, unasked")
        else:  # the agents of some releases fail to report events, even to a running dashboard
            events = head_folder(cluster).ray_logs / "events/event_GCS.log"
            wait_for(cluster, lambda: events.stat().st_size, "the event's file")
            os.utime(events, (0, 0))
        wait_for(cluster, lambda: node.ray_node_id in str(list_cluster_events()), "the event")


@pytest.mark.slow
def test_where_prometheus_is_set_up_its_files_come_without_a_caller(spark):
    env = {"RAY_PROMETHEUS_HOST": "http://127.0.0.1:9"}
    with small_cluster(spark, False, min_workers=0, max_workers=1, dashboard=True, env=env) as it:
        targets = head_folder(it).ray / "prom_metrics_service_discovery.json"
        wait_for(it, targets.exists, "the file of Prometheus' targets")


@pytest.mark.slow
def test_a_raylet_that_kills_unknown_children_starts_its_agents_itself(spark):
    env = {"RAY_kill_child_processes_on_worker_exit_with_raylet_subreaper": "true"}
    with small_cluster(spark, max_workers=1, env=env) as cluster:
        (node,) = workers(cluster)
        assert in_a_runtime_env() == "42"
        (boot,) = processes_of(node.node_id, "/code boot")
        names = re.compile("ray::RuntimeEnvAgent|runtime_env/agent/main.py")
        children = raylet_of(node.node_id).children()
        (agent,) = alive(children, lambda it: names.search(" ".join(it.cmdline())))
        assert not is_fork_of(agent, boot)
