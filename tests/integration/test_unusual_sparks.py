"""Sparks with unusual settings or sizes. Each test starts its own."""

from unittest import mock

import pyspark
import pytest
import ray

from ray_on_spark import ConfigError, map_in_ray, start_cluster, to_ray, to_spark
from ray_on_spark.control.state import ClusterState
from ray_on_spark.data import coordinator
from ray_on_spark_server.spark.jvm import ExtraCores
from tests.support.clusters import Latch, events, small_cluster, wait_for, workers
from tests.support.drivers import script
from tests.support.leaks import active_job_groups, nothing_left
from tests.support.pythons import python_without
from tests.support.sharing import all_parked, assert_both_got_on, contest, spark_tasks
from tests.support.sparks import SPARING, spark_session
from tests.support.timings import changed_timings

RELEASE = tuple(map(int, pyspark.__version__.split(".")[:2]))


def test_executors_without_this_ray_are_refused_before_anything_starts(tmp_path):
    with spark_session("local[1]", python=python_without(tmp_path, "ray-")) as spark:
        with pytest.raises(ConfigError, match=r"has no Ray.*Install 'ray\[default\]=="):
            start_cluster(spark)
        (packages,) = tmp_path.glob("venv/lib/*/site-packages")
        (packages / "ray-2.9.0.dist-info").mkdir()
        (packages / "ray-2.9.0.dist-info" / "METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
        with pytest.raises(ConfigError, match=r"has Ray 2\.9\.0, and the driver has"):
            start_cluster(spark)


def backlogs(spark):
    return {it for it in active_job_groups(spark) if "backlog" in it}


@pytest.mark.slow
def test_with_a_low_allocation_ratio_every_worker_gets_an_executor():
    """Spark asks for executors for only a share of its tasks, so the cluster adds empty tasks."""
    # Spark may ask for a third executor, but there is no machine for it.
    conf = SPARING | {"spark.executor.cores": "1", "spark.dynamicAllocation.maxExecutors": "3"}
    with (
        spark_session("local-cluster[2,1,1024]", conf) as spark,
        small_cluster(spark, connect=False, max_workers=2, startup_timeout=60) as cluster,
    ):
        assert [it.state for it in workers(cluster, None)] == ["running"] * 2
        wait_for(cluster, lambda: not backlogs(spark), "the empty tasks to go")

        cluster.scale(3)
        wait_for(cluster, lambda: backlogs(spark), "empty tasks for the third")
        manager = spark.sparkContext._jsc.sc().executorAllocationManager().get()
        wanted = manager.maxNumExecutorsNeededPerResourceProfile
        wait_for(cluster, lambda: wanted(0) == 3, "Spark to want just one more executor")
        wait_for(cluster, lambda: events(cluster, "waiting"), "the event about the queued worker")
        assert cluster.status().slots.waiting_tasks == 0 and not events(cluster, "lending")
        assert backlogs(spark), "closing must find them there, and leave no job"


@pytest.mark.skipif(RELEASE < (4, 3), reason="spark.task.cpus is whole before Spark 4.3")
@pytest.mark.parametrize("master", ["local[2]", "local-cluster[1,2,1024]"])
@pytest.mark.slow
def test_with_half_a_core_per_task_a_worker_holds_a_whole_core_and_data_moves(master, tmp_path):
    with (
        spark_session(master, {"spark.task.cpus": "0.5"}, executors="cluster" in master) as spark,
        small_cluster(spark, max_workers=1) as cluster,
    ):
        latch = Latch(tmp_path)
        wait_for(cluster, lambda: cluster.status().slots.total, "Spark's slots")
        assert (cluster.status().slots.total, cluster.status().slots.held_by_ray) == (4, 2)
        with all_parked(spark, cluster, tmp_path) as tasks:
            result = latch.task()
            tasks.let_go(0), tasks.let_go(1)
            wait_for(cluster, latch.nodes, "the Ray task")
        with spark_tasks(spark, 4, tmp_path) as tasks:
            wait_for(cluster, lambda: tasks.started() >= 2, "Spark to use the other core")
            wait_for(cluster, lambda: cluster.status().slots.waiting_tasks == 2, "the rest to wait")
            assert tasks.started() == 2
        latch.open()
        ray.get(result)
        assert to_spark(to_ray(spark.range(0, 3, 1, 1))).collect() == [(0,), (1,), (2,)]


@pytest.mark.slow
def test_with_one_slot_data_goes_both_ways_and_the_engines_take_turns(tmp_path):
    """Every setting of the cluster is a default."""
    with (
        changed_timings(time_slice_period=2),
        spark_session("local-cluster[1,1,1024]", executors=1) as spark,
        nothing_left(spark),
        start_cluster(spark) as cluster,
    ):
        kept = to_ray(spark.range(0, 400_000, 1, 2)).materialize()
        doubled = to_ray(spark.range(100)).map_batches(lambda it: {"id": it["id"] * 2})
        assert [row.id for row in to_spark(doubled).collect()] == list(range(0, 200, 2))
        assert to_spark(kept).count() == 400_000
        assert_both_got_on(contest(spark, tmp_path, enough=15), slots=1)
        assert not cluster.status().ended_nodes
        del kept, doubled
        ray.shutdown()


@pytest.mark.slow
def test_with_one_slot_and_no_parking_map_in_ray_needs_extra_cores_or_says_what_to_change():
    with (
        spark_session("local[1]") as spark,
        small_cluster(spark, min_workers=0, max_workers=1) as cluster,
        mock.patch.object(ClusterState, "can_park", lambda cluster, node: False),
    ):
        df = map_in_ray(spark.range(0, 3, 1, 1), lambda it: it, "id long", num_cpus=1)
        assert df.collect() == [(0,), (1,), (2,)]
        with (
            mock.patch.object(coordinator, "SECONDS_TO_SUSPECT_A_DEADLOCK", 1),
            mock.patch.object(ExtraCores, "may_work", lambda cores: False),
            pytest.raises(Exception, match="Give Spark another slot"),
        ):
            df.collect()
        assert cluster.status().state == "running"


UNPINNED_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from ray_on_spark.data.spark_jobs import _cancellable
from tests.support.clusters import ending_of, small_cluster, workers
from tests.support.leaks import active_job_groups

context = spark.sparkContext
assert type(context._gateway).__name__ == "JavaGateway"

def jobs():
    context._jsc.sc().listenerBus().waitUntilEmpty()
    listed = context._jsc.sc().statusStore().jobsList(None)
    text = lambda option: option.get() if option.isDefined() else ""
    return [
        (text(it.jobGroup()), text(it.description()), it.name(), it.jobTags().mkString(" "))
        for it in map(listed.apply, reversed(range(listed.size())))
    ]

context.setJobGroup("users", "A statement")
context.addJobTag("users-tag")
with small_cluster(spark, max_workers=2) as cluster:
    first, second = workers(cluster)
    cluster.scale(7)
    wait_until(lambda: len(jobs()) == 8, "the probe's job and the workers'")
    probe, *of_workers = jobs()
    assert probe[0].startswith("ray-on-spark-probe"), probe
    assert probe[1:] == ("Ray on Spark: sizing", "ray-on-spark", ""), probe
    assert sorted((group, text.split()[2], *rest) for group, text, *rest in of_workers) == sorted(
        (it.spark_job_group_id, it.node_id, "ray-on-spark", "") for it in workers(cluster, None)
    ), of_workers

    cluster.scale(2)
    wait_until(lambda: len(active_job_groups(spark)) == 2, "the queued jobs to end")
    assert to_ray(spark.range(0, 9, 1, 1)).count() == 9
    assert context.parallelize([1], 1).count() == 1
    moved, counted = [it for it in jobs() if it[2] != "ray-on-spark"]
    assert moved[:2] == counted[:2] == ("users", "A statement"), (moved, counted)
    assert "to_ray-" in moved[3] and counted[3] == "users-tag", (moved, counted)
    with _cancellable(spark, "to_ray"), ThreadPoolExecutor() as another_thread:
        assert "to_ray-" not in str(another_thread.submit(context.getJobTags).result())
    assert set(context.getJobTags()) == {"users-tag"}, context.getJobTags()

    context.cancelJobGroup("users")
    wait_until(lambda: len(active_job_groups(spark)) == 2, "both workers to have their slots")
    context.cancelJobGroup(first.spark_job_group_id)
    assert ending_of(cluster, first).cause == "cancelled in Spark"
    assert second.spark_job_group_id in active_job_groups(spark)
    assert second.node_id in [it.node_id for it in workers(cluster)]
"""


@pytest.mark.slow
def test_without_pinned_threads_each_job_has_its_own_group_description_and_tags(tmp_path):
    """As under Livy, Py4J may give any Python thread any of the JVM's threads."""
    log = tmp_path / "log"
    with script(UNPINNED_SCRIPT, log, PYSPARK_PIN_THREAD="false") as process:
        assert process.wait(150) == 0, log.read_text()
