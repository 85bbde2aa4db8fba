"""Spark has one executor with a single slot, and every setting is a default."""

from unittest import mock

import pytest
import ray

from ray_on_spark import map_in_ray, start_cluster, to_ray, to_spark
from ray_on_spark.control.state import ClusterState
from tests.support.clusters import small_cluster
from tests.support.leaks import nothing_left
from tests.support.sharing import assert_both_got_on, contest
from tests.support.sparks import spark_session
from tests.support.timings import changed_timings

pytestmark = pytest.mark.slow


def test_data_goes_both_ways_beside_a_kept_dataset_and_queues_take_turns(tmp_path):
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


@pytest.mark.extended
def test_an_actor_that_leaves_no_slot_to_feed_it_is_an_error_with_the_cure():
    with (
        spark_session("local[1]") as spark,
        small_cluster(spark, min_workers=0, max_workers=1) as cluster,
        mock.patch.object(ClusterState, "can_park", lambda cluster, node: False),
    ):
        df = map_in_ray(spark.range(0, 3, 1, 1), lambda it: it, "id long", num_cpus=1)
        with pytest.raises(Exception, match=r"cannot park, so no task can feed it\. Give Spark"):
            df.collect()
        assert cluster.status().state == "running"
