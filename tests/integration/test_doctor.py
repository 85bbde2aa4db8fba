"""`doctor` on real Spark and Ray."""

import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import ray

from ray_on_spark import ConfigError, StartupError, active_cluster, doctor
from ray_on_spark.diagnostics import checks, on_hosts
from ray_on_spark.diagnostics import doctor as steps
from ray_on_spark.diagnostics.report import Finding
from ray_on_spark.diagnostics.trial_cluster import TrialCluster
from tests.support.clusters import events, head_folder, raylet_of, small_cluster, supervisor_of
from tests.support.databricks import databricks_runtime
from tests.support.doctor import assert_healthy, check, not_ok
from tests.support.hosts import standalone_cluster
from tests.support.leaks import active_job_groups, nothing_left
from tests.support.pythons import python_without
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

SMALL = {"object_store_memory": "100m", "progress": False}
QUICK = SMALL | {"dashboard": False}
BIN = Path(sys.executable).parent


def state_of_this_process(spark):
    loggers = map(logging.getLogger, ("ray", "ray_on_spark"))
    return (
        dict(os.environ),
        [(it.level, list(it.handlers)) for it in loggers],
        [signal.getsignal(it) for it in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)],
        spark.sparkContext.getLocalProperty("spark.jobGroup.id"),
        ray.is_initialized(),
    )


def without_transfers(monkeypatch):
    for name in ("check_round_trip", "check_map_in_ray"):
        monkeypatch.setattr(steps, name, lambda *_: Finding("ok", "Left out of this test."))


def test_on_the_simulated_databricks_all_works_and_what_fell_back_has_no_secret(monkeypatch):
    told, check_ports, older = [], steps.check_ports, set(Path("/tmp").glob("ros-*"))

    def warn_with_every_secret(small):
        cluster = small.cluster
        told.extend(["forwarded-word", "given-word", "platforms-word"])
        told.append(cluster.status_page_link.partition("key=")[2])
        told.append(head_folder(cluster).secret.read_text())
        told.append((Path.home() / ".ray/auth_token").read_text())
        logging.getLogger("ray_on_spark").warning("A careless line: %s", " ".join(told))
        with pytest.raises(StartupError, match=r"already has doctor-\w+\. Call active_cluster"):
            doctor()
        assert spark.sparkContext.getLocalProperty("spark.scheduler.pool") == "notebook"
        # The check for leftovers knows every folder, process and variable of the cluster.
        assert set(map(str, set(Path("/tmp").glob("ros-*")) - older)) <= small.folders
        marked = {int(pid) for pid, _ in on_hosts._processes_of(small.run_id)}
        assert {raylet_of("head").pid, supervisor_of("worker-1").pid} <= marked
        assert "RAY_ADDRESS" in small.variables
        return check_ports(small)

    monkeypatch.setattr(steps, "check_ports", warn_with_every_secret)
    monkeypatch.setenv("FORWARDED", "forwarded-word")
    with (
        databricks_runtime() as runtime,
        spark_session("local[2]", runtime.conf | {"spark.scheduler.mode": "FAIR"}) as spark,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("DATABRICKS_HOST", "a-workspace")
        patch.setenv("DATABRICKS_TOKEN", "platforms-word")
        runtime.broken.add("registerBackgroundSparkJobGroup")
        spark.sparkContext.setLocalProperty("spark.scheduler.pool", "notebook")
        with nothing_left(spark):
            before = state_of_this_process(spark)
            report = doctor(env=["FORWARDED", "GIVEN=given-word"], **SMALL)
            assert state_of_this_process(spark) == before

    assert_healthy(report, warning=["fallbacks"])
    assert "FAIR scheduler (pool notebook), Databricks 16.4" in check(report, "Spark").detail
    assert "The same Ray node came back" in check(report, "parking and return").detail
    assert check(report, "closed doors").detail.count(": refused") == 11
    fallbacks = check(report, "fallbacks").detail
    assert "not registered as background Spark jobs" in fallbacks
    assert f"A careless line: {' '.join(['<hidden>'] * 6)}" in fallbacks
    shown = f"{report} {report._repr_html_()} {report.checks} {report.events}"
    assert [it for it in told if it in shown] == []


def test_it_refuses_a_wrong_setting_and_a_process_that_is_connected_to_ray(monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean 'head_host'"):
        doctor(head_hots="a")
    monkeypatch.setattr(ray, "is_initialized", lambda: True)
    with pytest.raises(StartupError, match=r"Call ray\.shutdown\(\) first"):
        doctor()


@pytest.mark.slow
class TestFaults:
    @pytest.fixture(scope="class")
    @classmethod
    def spark(cls):
        with spark_session("local[2]") as session:
            yield session

    def test_a_head_host_of_another_machine_fails_one_check_and_skips_those_after_it(self, spark):
        with nothing_left(spark):
            report = doctor(spark, head_host="192.0.2.1", **QUICK)  # nothing is sent to it
        outcomes = not_ok(report)
        assert outcomes.pop("executor to driver") == "failed" and not report.ok
        assert "head_host=" in check(report, "executor to driver").fix
        assert set(outcomes.values()) == {"skipped"}
        assert "start" in outcomes and "versions" not in outcomes

    def test_a_start_that_fails_is_reported_without_the_values_of_env(self, spark):
        settings = {"env": {"A": "a-word"}, "head_node_options": {"port": "a-word"}}
        with nothing_left(spark):
            report = doctor(spark, **QUICK, **settings)
        assert check(report, "start").outcome == "failed"
        assert "<hidden>" in check(report, "start").detail and "a-word" not in str(report)
        assert check(report, "nothing left behind").outcome == "ok"

    def test_ctrl_c_while_its_query_fills_spark_leaves_nothing(self, spark, monkeypatch):
        monkeypatch.setattr(checks, "_TASK_SECONDS", (600,))
        # PySpark's own handler would cancel the query for the doctor.
        usual = signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt():
            wait_until(lambda: (it := active_cluster()) and events(it, "lending"), "parking", 200)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt, daemon=True).start()
        try:
            with nothing_left(spark), pytest.raises(KeyboardInterrupt):
                doctor(spark, **QUICK)
        finally:
            signal.signal(signal.SIGINT, usual)
        assert not ray.is_initialized() and active_cluster() is None

    def test_a_step_that_hangs_is_given_up_and_what_is_left_is_named(self, spark, monkeypatch):
        def leave_a_process(small):
            env = os.environ | {on_hosts.RUN_VARIABLE: small.run_id}
            left.append(subprocess.Popen(["sleep", "600"], env=env))
            assert not [it for it in active_job_groups(spark) if "doctor" in it]
            return Finding("ok", "")

        def in_new_thread(call, seconds, usual=steps.in_new_thread):
            """Only the step that hangs gets less time, so a slow machine fails no other."""
            if short_limits:
                assert seconds == 100, "startup_timeout is the limit of each step"
            return usual(call, short_limits.pop() if short_limits else seconds)

        def check_task(small, usual=TrialCluster.check_task):
            short_limits.append(5)  # for the next step, which is parking
            return usual(small)

        left, short_limits = [], []
        monkeypatch.setattr(steps, "in_new_thread", in_new_thread)
        monkeypatch.setattr(TrialCluster, "check_task", check_task)
        monkeypatch.setattr(checks, "_TASK_SECONDS", (600,))
        monkeypatch.setattr(steps, "check_ports", leave_a_process)
        without_transfers(monkeypatch)
        with nothing_left(spark):
            report = doctor(spark, startup_timeout=100, **QUICK)
            left[0].kill()
            left[0].wait()
        assert not_ok(report) == {"parking and return": "failed", "nothing left behind": "failed"}
        assert "It had not finished" in check(report, "parking and return").detail
        assert f"process {left[0].pid} (sleep)" in check(report, "nothing left behind").detail


@pytest.mark.slow
def test_under_spark_submit_a_cluster_without_authentication_gives_exit_code_1():
    command = ["spark-submit", "--master", "local[2]", "--conf", "spark.log.level=ERROR"]
    command += [BIN / "ray-on-spark.py", "doctor", "--config", "conf/local.yaml"]
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "RAY_AUTH_MODE": "disabled"}
    with nothing_left(within=15):
        done = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True)
    shown = done.stdout.decode()
    assert done.returncode == 1 and "Failed: closed doors. 13 ok" in shown, shown
    assert "You opened the cluster with RAY_AUTH_MODE=disabled" in shown
    assert shown.count(": OPEN") == 9 and "Job server: refused" in shown


@pytest.mark.slow
class TestOtherSparks:
    def test_on_hosts_with_gpus_whose_python_has_only_ray(self, tmp_path):
        python = python_without(tmp_path, "ray_on_spark", "pandas")
        gpus = {"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": "1"}
        with (
            standalone_cluster(gpus=True, shared_paths=[tmp_path]) as site,
            spark_session(site.master_url, site.conf(gpus), executors=2, python=python) as spark,
            nothing_left(spark),
        ):
            unreachable = doctor(spark, head_host="127.0.0.1", **QUICK)
            all_gpus, one_gpu = doctor(spark, **SMALL), doctor(spark, gpus=1, **QUICK)
        assert "cannot reach this process" in check(unreachable, "executor to driver").detail

        transfers = ["to_ray and to_spark", "map_in_ray"]
        assert_healthy(all_gpus, warning=["versions"], skipped=transfers)
        assert "(host-one, host-two)" in check(all_gpus, "nothing left behind").detail
        assert "CUDA_VISIBLE_DEVICES=" in check(all_gpus, "Ray task").detail

        # A worker with only some of its executor's GPUs cannot park.
        assert_healthy(one_gpu, warning=["versions", "parking and return"], skipped=transfers)

    def test_on_a_wide_executor_encrypted_then_open_and_a_later_cluster_works(self, monkeypatch):
        with spark_session("local-cluster[1,4,1024]", executors=1) as spark, nothing_left(spark):
            report = doctor(spark, encrypt=True, port_range="20000-20999", **SMALL)
            assert_healthy(report)
            assert "1 x (4 CPUs" in check(report, "plan").detail
            for words in ("with 2 CPUs", "through a resource profile", "encryption is on"):
                assert words in check(report, "start").detail

            without_transfers(monkeypatch)
            report = doctor(spark, authenticate=False, lend_to_spark=False, **QUICK)
            opened = check(report, "closed doors")
            assert opened.outcome == "failed" and "Remove authenticate=False" in opened.fix

            with small_cluster(spark, max_workers=1):
                with pytest.raises(StartupError, match="already has"):
                    doctor(spark)
                assert ray.get(ray.remote(lambda: 7).remote()) == 7

    def test_under_dynamic_allocation_from_no_executor(self):
        conf = {
            "spark.dynamicAllocation.enabled": "true",
            "spark.dynamicAllocation.shuffleTracking.enabled": "true",
            "spark.executor.cores": "1",
        }
        with spark_session("local-cluster[2,1,1024]", conf) as spark, nothing_left(spark):
            assert_healthy(doctor(spark, **QUICK))
