"""A Ray that still works, but whose private interfaces are not those that we know."""

import html
import os
import subprocess
import sys

import pytest
import ray
from click.testing import CliRunner

from ray_on_spark import StartupError, start_cluster
from ray_on_spark.cli import main
from tests.support.breaking import changed_ray
from tests.support.clusters import (
    SMALL,
    Latch,
    node_id_task,
    processes_of,
    raylet_of,
    small_cluster,
    wait_for,
    workers,
)
from tests.support.drivers import script
from tests.support.leaks import nothing_left
from tests.support.processes import is_fork_of
from tests.support.sharing import parked, spark_tasks

NODE, SERVICES, WORKER = "_private/node.py", "_private/services.py", "_private/worker.py"
RANGE = "tested with Ray 2.37 to 2.61"
AUTO_INIT_USERS = ("_private/client_mode_hook.py", "util/placement_group.py")
_PERSIST_PORT_FOR_AGENTS_ONLY = """
def _persist_port(folder, node, name, port, usual=ray._raylet.persist_port, sys=sys):
    if "boot" in sys.argv:
        raise TypeError("a new kind of id")
    usual(folder, node, name, port)
ray._raylet.persist_port = _persist_port
"""
_WITHOUT_DRAIN_NODE = """
class _GcsClient:
    def __init__(self, *args, usual=ray._raylet.GcsClient, **kwargs):
        self.usual = usual(*args, **kwargs)
    def __getattr__(self, name):
        return getattr(self.usual, name.replace("drain_node", "gone"))
ray._raylet.GcsClient = _GcsClient
"""
_ANOTHER_DASHBOARD_ARGUMENT = [
    (NODE, "include_dashboard: Optional[bool]", "with_ui: Optional[bool]"),
    (NODE, "            include_dashboard,\n", "            with_ui,\n"),
    (NODE, "include_dashboard=self._ray_params", "with_ui=self._ray_params"),
]
slow = pytest.mark.slow


def renamed(name, *files):
    return [(file, name, f"{name}_anew") for file in files]


def renamed_method(name):
    return [(NODE, f"{lead}{name}(", f"{lead}{name}_anew(") for lead in ("def ", "self.")]


def after_import(code):
    """For what Ray has only in compiled form."""
    return ("__init__.py", "\n__all__ = [", f"\n{code}\n__all__ = [")


def our_warnings(caplog):
    return [it.getMessage() for it in caplog.records if it.name == "ray_on_spark"]


def test_without_its_shortcuts_a_cluster_works_and_says_so_once(spark, tmp_path, caplog):
    env = changed_ray(
        tmp_path,
        ("scripts/scripts.py", "\ndef main():", "\nimport ray.util.state.state_cli\ndef main():"),
        *renamed_method("_init_gcs_client"),
        *renamed_method("start_raylet"),
        *renamed_method("start_ray_client_server"),
        *_ANOTHER_DASHBOARD_ARGUMENT,
        (SERVICES, '"-u",\n        log_monitor_filepath', '"-uB",\n        log_monitor_filepath'),
    )
    with small_cluster(spark, max_workers=2, dashboard=True, env=env) as cluster:
        nodes = workers(cluster)
        assert ray.get(node_id_task().remote(), timeout=60) in {it.ray_node_id for it in nodes}
        assert processes_of(nodes[0].node_id, "log_monitor.py")
        assert cluster.client_address and not cluster.status().problems
        (dashboard,) = processes_of("head", "dashboard/dashboard.py")
        assert dashboard.environ()["HOME"] == dashboard.environ()["RAY_ON_SPARK_NODE_FOLDER"]
        assert raylet_of("head").environ()["HOME"] == os.environ["HOME"]
    (line,) = our_warnings(caplog)
    assert line.startswith(f"Ray {ray.__version__} has changed") and "\n" not in line
    for cause in (
        "ray.util.state.state_cli",
        "Node._init_gcs_client is missing",
        "Node.start_raylet is missing",
        "Node.start_ray_client_server is missing",
        "Node.start_api_server has another signature",
        "log monitor is no longer run as a plain script",
    ):
        assert cause in line


@pytest.mark.parametrize(
    ("edits", "causes", "is_preforked"),
    [
        pytest.param(
            renamed("ConsolePopen", SERVICES), ["ConsolePopen is missing"], False, id="preforking"
        ),
        pytest.param(
            [
                ("dashboard/http_server_head.py", "web.TCPSite(", "web.TCPSite ("),
                ("autoscaler/v2/monitor.py", "sleep(AUTOSCALER_", "sleep(0 + AUTOSCALER_"),
            ],
            ["a dashboard that starts on first use", "the autoscaler's next tick"],
            True,
            id="waiting",
            marks=slow,
        ),
        pytest.param(
            _ANOTHER_DASHBOARD_ARGUMENT, ["ahead of the dashboard"], True, id="late", marks=slow
        ),
    ],
)
def test_without_a_saving_the_services_start_as_ray_starts_them(
    spark, tmp_path, caplog, edits, causes, is_preforked
):
    env = changed_ray(tmp_path, *edits)
    with small_cluster(spark, min_workers=0, max_workers=1, dashboard=True, env=env) as cluster:
        task = ray.remote(runtime_env={"env_vars": {"ANSWER": "42"}})(lambda: os.environ["ANSWER"])
        assert ray.get(task.remote(), timeout=60) == "42"
        wait_for(cluster, lambda: processes_of("head", "dashboard/dashboard.py"), "it, unasked")
        assert cluster.dashboard_link and cluster.client_address and not cluster.status().problems
        (agent,) = processes_of("head", "ray::RuntimeEnvAgent")
        assert is_fork_of(agent, *processes_of("head", "/code boot")) == is_preforked
    (line,) = our_warnings(caplog)
    assert all(it in line for it in causes), line


@slow
def test_on_an_untested_release_spark_runs_beside_a_busy_worker_until_that_parks(
    spark, tmp_path, caplog
):
    (metadata := tmp_path / "ray-2.999.0.dist-info/METADATA").parent.mkdir()
    metadata.write_text("Name: ray\nVersion: 2.999.0\n")
    env, latch = {"PYTHONPATH": str(tmp_path)}, Latch(tmp_path)
    with small_cluster(spark, max_workers=1, cpus=2, env=env) as cluster:
        (node,), work = workers(cluster), [latch.task() for _ in range(6)]
        wait_for(cluster, latch.nodes, "a task to start")
        with spark_tasks(spark, 2, tmp_path) as tasks:
            wait_for(cluster, tasks.started, "Spark to get its share")
            latch.open()
            wait_for(cluster, lambda: tasks.started() == 2 and parked(cluster), "a hand-over")
            assert ray.get(work, timeout=60) == [node.ray_node_id] * 6
        assert ray.get(node_id_task().remote(), timeout=60) == node.ray_node_id
    (line,) = [it for it in our_warnings(caplog) if "works without" in it]
    assert "hand-overs by busy workers" in line and "one import of Ray" in line and RANGE in line


@slow
def test_a_shortcut_falls_back_alone_even_on_a_change_that_no_check_sees(spark, tmp_path, caplog):
    env = changed_ray(
        tmp_path,
        after_import(_PERSIST_PORT_FOR_AGENTS_ONLY),
        *renamed("start_ray_process", SERVICES),
    )
    with small_cluster(spark, min_workers=0, max_workers=1, env=env):
        assert ray.get(ray.remote(lambda: 42).remote(), timeout=60) == 42
    (line,) = our_warnings(caplog)
    for cause in ("TypeError: a new kind of id", "start_ray_process is"):
        assert cause in line
    assert "dashboard" not in line


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        pytest.param(
            [after_import(_WITHOUT_DRAIN_NODE)], "GcsClient.drain_node is missing", id="method"
        ),
        pytest.param(
            renamed("--monitor-ip", "autoscaler/v2/monitor.py"),
            '"--monitor-ip" is missing from ray/autoscaler/v2/monitor.py',
            id="script",
        ),
        pytest.param(
            [("scripts/scripts.py", '"--no-monitor",', '"--no-autoscaler",')],
            "`ray start --no-monitor` is missing",
            id="option",
            marks=slow,
        ),
        pytest.param(
            renamed("self.max_bytes", NODE), "Node.max_bytes is missing", id="member", marks=slow
        ),
    ],
)
def test_without_what_it_needs_the_start_fails_and_leaves_nothing(spark, tmp_path, edits, cause):
    env, log, page = changed_ray(tmp_path, *edits), tmp_path / "log", tmp_path / "run.html"
    with nothing_left(spark), pytest.raises(StartupError) as failure:
        start_cluster(spark, max_workers=1, env=env, event_log=log, **SMALL)
    for words in (cause, f"Ray {ray.__version__} lacks", RANGE, "pip install"):
        assert words in str(failure.value)
    CliRunner().invoke(main, ["report", str(log), "--output", str(page)], catch_exceptions=False)
    assert cause in html.unescape(page.read_text()).partition("<h2>Failures")[2]


def test_without_what_it_needs_a_transfer_fails_before_it_does_anything(tmp_path):
    env = changed_ray(tmp_path, *renamed("self._key", "data/grouped_data.py"))
    code = """if True:
        from ray_on_spark import TransferError, to_ray, to_spark
        for transfer in (to_ray, to_spark):
            try:
                transfer(None)
            except TransferError as error:
                print(error)
    """
    lines = subprocess.check_output([sys.executable, "-c", code], env=os.environ | env, text=True)
    told = ("GroupedData._key is missing", f"Ray {ray.__version__} lacks", RANGE)
    assert [all(it in line for it in told) for line in lines.splitlines()] == [True, True]


@slow
def test_a_driver_without_its_patches_says_so_once_and_closes_cleanly(tmp_path):
    env = changed_ray(
        tmp_path,
        *renamed("auto_init_ray", "_private/auto_init_hook.py", *AUTO_INIT_USERS),
        *renamed("_all_contexts", "util/client/__init__.py"),
        *renamed("custom_excepthook", WORKER),
        (WORKER, "def disconnect(", "def disconnect_anew("),
        (WORKER, "    disconnect(", "    disconnect_anew("),
    )
    text = """
        with start_cluster(min_workers=0, max_workers=1, dashboard=False):
            ray.init()
            print("the answer is", ray.get(ray.remote(lambda: 42).remote()))
        print("still connected:", ray.is_initialized())
    """
    with nothing_left(within=20), script(text, tmp_path / "log", **env) as process:
        code = process.wait(120)
    log = (tmp_path / "log").read_text()
    assert (code, "the answer is 42" in log, "still connected: False" in log) == (0, True, True), (
        log
    )
    (line,) = [it for it in log.splitlines() if "works without" in it]
    for name in ("auto_init_ray", "_all_contexts", "excepthook", "disconnect is"):
        assert name in line
