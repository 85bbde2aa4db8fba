"""Real YARN, with its physical and its virtual memory check on."""

import contextlib
import functools
import os
import re
import sys
import threading
import time

import numpy as np
import pytest
import ray

from ray_on_spark.config.units import GIB, MIB
from tests.platforms.containers import (
    DEFAULT_HEAPS_FULL,
    ROOMY,
    assert_answered_without_advice,
    overheads,
    run_the_doctor,
    wait_until_nothing_is_left,
)
from tests.support import in_driver
from tests.support.applications import PROJECT, TOOLS, as_options, puppet, recipe
from tests.support.clusters import events, settle, wait_for, workers
from tests.support.doctor import assert_healthy
from tests.support.plans import pasted
from tests.support.processes import alive
from tests.support.waiting import wait_until
from tests.support.yarn import yarn_cluster

pytestmark = pytest.mark.platform

ONE_EXECUTOR = {"spark.pyspark.python": sys.executable, "spark.executor.instances": 1}


@contextlib.contextmanager
def application(site, conf, mode="client"):
    """Fails if anything is left once it has ended."""
    options = ["--master", "yarn", "--deploy-mode", mode, *as_options(ONE_EXECUTOR | conf)]
    with puppet(site.shared, functools.partial(site.submit, *options)) as started:
        yield started
    wait_until_nothing_is_left(site)


def processes(site, containing, name="python"):
    found = (it for host in site.hosts for it in host.processes(containing))
    return alive(found, lambda it: it.name().startswith(name))


def executors(site):
    return processes(site, "ExecutorBackend", "java")


class TestWithBothChecks:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        with yarn_cluster() as started:
            for path in (TOOLS / "environment", TOOLS / "environment.tar", PROJECT / "examples"):
                (started.shared / path.name).symlink_to(path)
            yield started

    @pytest.mark.timeout(700)  # most of it is YARN unpacking the environment
    @pytest.mark.parametrize("mode", ["cluster", "client"])
    def test_the_recipe(self, site, mode):
        submission = site.submit(*(mode if it == "cluster" else it for it in recipe("YARN")))
        code = submission.exit_code()
        output = site.container_output() if mode == "cluster" else submission.output()
        assert code == 0, f"{submission.output()[-3000:]}\n{output[-6000:]}"
        assert_answered_without_advice(output)
        wait_until_nothing_is_left(site)

    def test_the_doctor_finds_the_recipes_sizes_healthy_in_cluster_mode(self, site):
        sizes = dict(it.split("=") for it in recipe("YARN") if re.match(r"spark\.\w+\.memory", it))
        with application(site, sizes, "cluster") as app:
            assert_healthy(app.run(run_the_doctor))

    def test_default_containers_are_refused_and_the_suggested_settings_survive_full_use(self, site):
        # With less, YARN kills plain PySpark.
        conf = DEFAULT_HEAPS_FULL | overheads("1g")
        with application(site, conf, "cluster") as app:
            outcome, message = app.run(in_driver.complaint)
        assert outcome == "refused"
        assert "virtual memory" in message
        with application(site, conf | pasted(message), "cluster") as app:
            plan = app.run(in_driver.start())
            assert plan.warnings == ()
            app.run(in_driver.use_everything)


class TestWithThePhysicalCheckAlone:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls):
        with yarn_cluster({"yarn.nodemanager.vmem-check-enabled": "false"}) as started:
            yield started

    @pytest.mark.parametrize(
        ("cores", "overhead", "memory"), [(1, "2560m", 512 * MIB), (2, "3840m", GIB)]
    )
    def test_a_small_overhead_is_put_to_use_and_survives(self, site, cores, overhead, memory):
        conf = {"spark.executor.cores": cores, "spark.executor.memoryOverhead": overhead}
        with application(site, in_driver.full_heap("executor", "2g") | conf) as app:
            shape = app.run(in_driver.start()).groups["worker"].shape
            assert shape.memory >= memory
            assert shape.object_store_memory >= 300 * MIB
            app.run(in_driver.use_everything)

    def test_a_container_killed_for_memory_is_told_as_that_and_replaced(self, site):
        with application(site, ROOMY) as app:
            app.run(in_driver.start(dashboard=False))
            error = app.run(in_driver.overeat)
            (failure,) = app.run(in_driver.failures_once_replaced)
            told = r"physical memory limits.*limit of 4 GiB.*spark\.executor\.memoryOverhead"
            assert re.search(f"out of memory.*{told}", failure)
            assert error.startswith("NodeDiedError")

            (executor,) = executors(site)
            executor.kill()
            app.run(lambda it: wait_for(it.cluster, lambda: events(it.cluster, "failed")[1:], "it"))
            failure = app.run(in_driver.failures_once_replaced)[1]
            assert re.search(r"(?s)executor lost.*137.*often for memory", failure)

    def test_dynamic_allocation_follows_ray_and_keeps_a_parked_workers_executor(self, site):
        conf = ROOMY | {
            "spark.executor.instances": 0,
            "spark.dynamicAllocation.enabled": "true",
            "spark.dynamicAllocation.shuffleTracking.enabled": "true",
            "spark.dynamicAllocation.maxExecutors": 2,
            "spark.dynamicAllocation.executorIdleTimeout": "6s",
        }

        def grow_and_park(driver):
            cluster = driver.cluster
            cluster.scale(2)
            first, _ = settle(cluster, 2)
            make = ray.remote(max_retries=0, scheduling_strategy=in_driver.on(first))
            driver.kept = make(lambda: np.arange(1 << 20)).remote()
            ray.wait([driver.kept], fetch_local=False)
            cluster.adapt(minimum=0, maximum=2)
            assert driver.spark.sparkContext.parallelize(range(8), 8).sum() == 28
            assert events(cluster, "lending")
            wait_for(cluster, lambda: len(workers(cluster, None)) == 1, "the empty worker to go")

        def let_go(driver):
            assert ray.get(driver.kept)[-1] == (1 << 20) - 1
            assert not events(driver.cluster, "failed")
            driver.cluster.scale(0, force=True)

        with application(site, conf, "cluster") as app:
            app.run(in_driver.start(min_workers=0, dashboard=False))
            app.run(grow_and_park)
            wait_until(lambda: len(executors(site)) == 1, "YARN to take one container back")
            app.run(let_go)
            wait_until(lambda: not executors(site), "YARN to take the other")

    def test_a_parked_worker_with_no_parent_counts_in_its_container_and_ends_with_it(self, site):
        def park(driver):
            context = driver.spark.sparkContext
            job = context.parallelize([600], 1).foreach
            threading.Thread(target=job, args=[time.sleep], daemon=True).start()
            wait_for(driver.cluster, lambda: events(driver.cluster, "lending"), "it to park")

        with application(site, ROOMY, "cluster") as app:
            app.run(in_driver.start(dashboard=False))
            (agent,) = processes(site, "/code agent")
            agent.parent().kill()
            app.run(park)
            (executor,) = executors(site)
            assert executor not in agent.parents()
            # YARN gives an orphan to the leader of its session.
            assert os.getsid(agent.pid) == os.getsid(executor.pid)
            (driver,) = processes(site, "yarn.ApplicationMaster", "java")
            driver.kill()
