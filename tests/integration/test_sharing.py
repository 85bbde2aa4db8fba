"""Ray and Spark on the same two slots."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_on_spark.control.policies import lending
from tests.support.clusters import (
    batch_sizes,
    ending_of,
    events,
    settle,
    small_cluster,
    wait_for,
    workers,
)
from tests.support.leaks import active_job_groups
from tests.support.sparks import spark_session


@pytest.fixture(scope="module")
def spark():
    with spark_session("local[2]") as session:
        yield session


@pytest.fixture(autouse=True)
def warn_sooner(monkeypatch):
    monkeypatch.setattr(lending, "SECONDS_BEFORE_WARNING", lending.SECONDS_BEFORE_LENDING + 1)


def three_stage_query(spark):
    counts = spark.range(0, 1000, 1, 4).selectExpr("id % 10 as digit").groupBy("digit").count()
    return counts.groupBy("count").count().collect()


def on(node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.ray_node_id, soft=False)}


class TestWhenRayHoldsBothSlots:
    @pytest.fixture(scope="class")
    def cluster(self, spark):
        with small_cluster(spark, max_workers=2) as started:
            yield started

    def test_idle_workers_lend_for_a_whole_query_and_return(self, spark, cluster):
        before = settle(cluster, 2)
        wait_for(cluster, lambda: all(it.idle_seconds > 2 for it in workers(cluster)), "idleness")
        assert three_stage_query(spark) == [(100, 10)]
        settle(cluster, 2)
        assert {ending_of(cluster, node).cause for node in before} == {"lent to Spark"}
        assert len(cluster.status().ended_nodes) == 2, "no worker came back between the stages"
        kinds = [event.kind for event in cluster.events()]
        assert (kinds.count("lending"), kinds.count("returning"), "failed" in kinds) == (
            1,
            1,
            False,
        )

    def test_a_node_in_sparks_queue_says_why_and_goes_with_its_demand(self, spark, cluster):
        settle(cluster, 2)
        cluster.adapt(maximum=3)
        group = placement_group([{"CPU": 1}] * 3, strategy="STRICT_SPREAD")
        (told,) = wait_for(cluster, lambda: events(cluster, "waiting"), "word of a queued node")
        (queued,) = workers(cluster, "queued")
        assert queued.reason == "waiting for 1 Spark slot: of 2, Ray holds 2 and 0 are free"
        assert queued.reason in told.message
        remove_placement_group(group)
        assert ending_of(cluster, queued).cause == "no longer needed"
        assert queued.spark_job_group_id not in active_job_groups(spark)

    def test_an_actor_or_an_only_copy_keeps_its_worker_and_the_user_is_told(self, spark, cluster):
        @ray.remote(num_cpus=0)
        class Stayer:
            def ping(self):
                return "here"

        first, second = settle(cluster, 2)
        actor = Stayer.options(**on(first)).remote()
        made = ray.remote(lambda: np.ones(1 << 20)).options(max_retries=0, **on(second)).remote()
        ray.get(actor.ping.remote())
        ray.wait([made], fetch_local=False)

        with ThreadPoolExecutor() as pool:
            query = pool.submit(three_stage_query, spark)
            try:
                (told,) = wait_for(cluster, lambda: events(cluster, "spark_blocked"), "a warning")
                assert not query.done()
            finally:
                ray.kill(actor)
            assert query.result() == [(100, 10)]
        assert all(word in told.message for word in (first.node_id, second.node_id, "force=True"))
        assert ray.get(made).sum() == 1 << 20
        assert len(events(cluster, "spark_blocked")) == 1


def test_a_reserved_slot_no_lending_and_an_upscaling_speed_are_honoured(spark):
    settings = {"min_workers": 1, "max_workers": 2, "reserve_for_spark": 1, "lend_to_spark": False}
    with small_cluster(spark, connect=False, upscaling_speed=1, **settings) as cluster:
        (node,) = workers(cluster)
        cluster.scale(3)
        told = ["Ray may take 1 of Spark's slots and has 1"] * 2
        wait_for(cluster, lambda: [it.reason for it in workers(cluster, "held")] == told, "them")
        assert batch_sizes(cluster) == [1, 1, 1]

        # Tasks queue for the one slot for longer than lending would wait.
        seconds = lending.SECONDS_BEFORE_LENDING + 2
        slow = spark.sparkContext.parallelize([seconds, 0], 2)
        assert slow.map(lambda it: __import__("time").sleep(it)).count() == 2
        assert [it.node_id for it in workers(cluster)] == [node.node_id]
        assert events(cluster, "lending") == []
