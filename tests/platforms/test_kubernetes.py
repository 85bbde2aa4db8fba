"""Spark's real Kubernetes scheduler and a real API server. The node is a stand-in."""

import contextlib
import json
import os
import re
import tempfile

import pytest
import ray

from ray_on_spark.config.units import GIB, MIB
from tests.platforms.containers import (
    DEFAULT_HEAPS_FULL,
    ROOMY,
    assert_answered_without_advice,
    run_the_doctor,
    wait_until_nothing_is_left,
)
from tests.support import in_driver
from tests.support.applications import PROJECT, as_options, puppet, recipe
from tests.support.clusters import Latch, ending_of, events, node_id_task, wait_for, workers
from tests.support.doctor import assert_healthy
from tests.support.kubernetes import kubernetes_cluster
from tests.support.plans import pasted
from tests.support.waiting import wait_until

pytestmark = pytest.mark.platform

ONE_EXECUTOR = {"spark.kubernetes.container.image": "ours", "spark.executor.instances": 1}
RECOVERY_MODE = "spark.kubernetes.allocation.recoveryMode.enabled"
SMALL = in_driver.full_heap("executor", "2g") | {"spark.executor.memoryOverhead": "3g"}
SHARED_MEMORY = {
    "spark.kubernetes.executor.volumes.emptyDir.shm.mount.path": "/dev/shm",
    "spark.kubernetes.executor.volumes.emptyDir.shm.options.medium": "Memory",
}


@pytest.fixture(scope="module")
def site():
    with kubernetes_cluster() as started:
        yield started


@contextlib.contextmanager
def application(site, conf, mode="client"):
    def submit(script, *arguments):
        options = ["--master", site.master_url, "--deploy-mode", mode]
        return site.submit(
            *options, *as_options(ONE_EXECUTOR | conf), f"local://{script}", *arguments
        )

    with puppet(site.shared, submit) as started:
        yield started
    wait_until_nothing_is_left(site)


@pytest.mark.parametrize("mode", ["cluster", "client"])
def test_the_recipe(site, mode):
    words = recipe("Kubernetes", API_SERVER=site.api.url, IMAGE="ours", PROJECT=PROJECT)
    submission = site.submit(*(mode if it == "cluster" else it for it in words))
    code, output = submission.exit_code(), submission.output()
    wait_until_nothing_is_left(site)
    if mode == "cluster":  # spark-submit has not the pod's exit code
        driver = [it for it in site.ended if it.role == "driver"][-1]
        code, output = driver.exit_code, driver.log()
    assert code == 0, output[-6000:]
    assert_answered_without_advice(output)


def test_default_pods_are_warned_of_and_the_suggested_settings_survive_full_use(site):
    with application(site, {}, "cluster") as app:
        outcome, message = app.run(in_driver.complaint)
    assert outcome == "warned"
    assert "The head has too little room in the driver's container" in message
    with application(site, DEFAULT_HEAPS_FULL | pasted(message), "cluster") as app:
        assert app.run(in_driver.start()).warnings == ()
        app.run(in_driver.use_everything)


@pytest.mark.parametrize(
    ("volume", "cores", "overhead", "memory"),
    [({}, 2, "3g", GIB), (SHARED_MEMORY, 1, "2560m", 950 * MIB)],
    ids=["store-on-disk", "store-in-memory"],
)
def test_a_small_overhead_is_put_to_use_and_survives(site, volume, cores, overhead, memory):
    conf = {"spark.executor.cores": cores, "spark.executor.memoryOverhead": overhead}
    with application(site, SMALL | volume | conf) as app:
        plan = app.run(in_driver.start())
        assert ("go to disk" in "".join(plan.warnings)) == (not volume)
        assert plan.groups["worker"].shape.memory >= memory
        assert plan.groups["worker"].shape.object_store_memory >= 300 * MIB
        app.run(in_driver.use_everything)
        (raylet,) = site.pods("executor")[0].processes("--raylet_socket_name")
        place = "/dev/shm" if volume else "/tmp/ros-"
        assert any(it.startswith(f"--plasma_directory={place}") for it in raylet.cmdline())
        assert_healthy(app.run(run_the_doctor), warning=[] if volume else ["plan"])


def test_pods_with_a_read_only_root_need_no_setting_of_ours(site):
    template = site.shared / "read-only.json"
    container = {"name": "spark", "securityContext": {"readOnlyRootFilesystem": True}}
    template.write_text(json.dumps({"spec": {"containers": [container]}}))
    conf = dict(ROOMY)
    for role in ("driver", "executor"):
        # What Spark itself needs there.
        scratch = f"spark.kubernetes.{role}.volumes.emptyDir.spark-local-dir-1.mount.path"
        conf[scratch] = conf["spark.local.dir"] = folder = "/var/data/a-name-too-long-for-a-socket"
        conf[f"spark.{role}.extraJavaOptions"] = f"-Djava.io.tmpdir={folder}"
        conf[f"spark.kubernetes.{role}.podTemplateFile"] = template
    with application(site, conf, "cluster") as app:
        app.run(in_driver.start())

        def look(driver):
            def facts():
                session = ray.get_runtime_context().worker.node.get_session_dir_path()
                return os.getuid(), os.access("/tmp", os.W_OK), os.path.realpath(session)

            assert driver.cluster.dashboard_link
            assert driver.cluster.status().problems == []
            return facts(), ray.get(ray.remote(facts).remote())

        for user, can_write, session in app.run(look):
            assert (user, can_write) == (185, False)
            assert session.startswith(folder)


@pytest.mark.parametrize("minimum", [0, 1])
def test_an_evicted_pods_worker_drains_at_once_finishes_its_task_and_is_replaced(site, minimum):
    latch = Latch(tempfile.mkdtemp(dir=site.shared))
    os.chmod(latch._folder, 0o777)
    conf = ROOMY | {"spark.decommission.enabled": "true", "spark.executor.cores": 2}
    # Spark itself replaces a pod only once it has gone.
    with application(site, conf | {"spark.executor.instances": 2}) as app:
        app.run(in_driver.start(min_workers=minimum, max_workers=1, dashboard=False))

        def begin(driver):
            driver.running = latch.task(max_retries=0)
            wait_for(driver.cluster, latch.nodes, "the task")
            wait_for(
                driver.cluster, lambda: driver.cluster.status().resources["CPU"].used, "word of it"
            )

        def see_it_through(driver):
            cluster = driver.cluster
            (old,) = wait_for(cluster, lambda: workers(cluster, "draining"), "the drain")
            (new,) = wait_for(cluster, lambda: workers(cluster), "a replacement, with no demand")
            assert ray.get(node_id_task().remote()) == new.ray_node_id, "not the old one's free CPU"
            latch.open()
            assert ray.get(driver.running) == old.ray_node_id
            assert ending_of(cluster, old).cause == "executor decommissioned"
            assert (len(events(cluster, "draining")), events(cluster, "failed")) == (1, [])

        app.run(begin)
        (pod,) = [it for it in site.pods("executor") if it.processes("/code supervisor")]
        pod.delete(grace=200)
        app.run(see_it_through)
        wait_until(lambda: pod.reason, "the pod to go long before its grace ends")


LIMIT_AND_SETTING = r"pod has a limit of 4 GiB.*Raise spark\.executor\.memoryOverhead"


def test_rays_own_kill_for_memory_is_told_with_the_limit_and_the_setting(site):
    with application(site, ROOMY) as app:
        app.run(in_driver.start(dashboard=False))
        assert app.run(in_driver.overeat).startswith("OutOfMemoryError")
        (told,) = app.run(
            lambda it: wait_for(it.cluster, lambda: events(it.cluster, "degraded"), "it")
        )
        assert re.search(f"killed a task or actor for memory.*{LIMIT_AND_SETTING}", told.message)


def test_a_pod_killed_for_memory_is_told_as_that_and_its_wide_worker_comes_back(site):
    with application(site, ROOMY | {"spark.executor.cores": 2}) as app:
        # As when memory is taken faster than Ray's monitor looks.
        app.run(in_driver.start(dashboard=False, env={"RAY_memory_monitor_refresh_ms": "0"}))
        (pod,) = site.pods("executor")
        error = app.run(in_driver.overeat)
        (failure,) = app.run(in_driver.failures_once_replaced)
        assert pod.reason == "OOMKilled"
        assert re.search(f"out of memory.*{LIMIT_AND_SETTING}", failure)
        assert error.startswith("NodeDiedError")

        # That pod may have been asked for before Spark turned to narrow ones. The next is not.
        site.pods("executor")[0].delete()
        app.run(lambda it: wait_for(it.cluster, lambda: events(it.cluster, "failed")[1:], "it"))
        app.run(in_driver.failures_once_replaced)

        def recovery_mode_afterwards(driver):
            driver.cluster.close()
            return driver.spark.sparkContext.getConf().get(RECOVERY_MODE)

        assert app.run(recovery_mode_afterwards) is None
