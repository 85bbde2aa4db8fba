"""Transfers on two executors, which are lost with their workers and their shuffle files."""

import pytest

from ray_on_spark import to_ray, to_spark
from tests.support.clusters import ending_of, executor_of, small_cluster, workers
from tests.support.sparks import spark_session

pytestmark = pytest.mark.slow

ROWS = 80_000
SHUFFLING = {"spark.sql.autoBroadcastJoinThreshold": "-1", "spark.sql.adaptive.enabled": "false"}


def test_shuffled_rows_come_back_the_same_and_a_checkpoint_needs_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("ray_on_spark.data.to_ray.BLOCK_BYTES", 150_000)
    with spark_session("local-cluster[2,1,1024]", SHUFFLING, executors=2) as spark:
        spark.sparkContext.setCheckpointDir(str(tmp_path))
        rows = spark.range(0, ROWS, 1, 4).selectExpr("id", "id % 1000 as key")
        joined = rows.join(spark.range(1000).toDF("key"), "key")
        shuffled = rows.selectExpr("map(key, id) as pair", "id").repartition(2)
        with small_cluster(spark, max_workers=2) as cluster:
            datasets = [to_ray(joined), to_ray(shuffled)]
            first = [to_spark(it).collect() for it in datasets]
            assert [it.key for it in first[0]] == [it.key for it in joined.collect()]
            detached = to_spark(datasets[1], detach=True)
            limited = to_spark(to_ray(rows.limit(ROWS // 2)))
            first_limited = limited.collect()
            doomed = workers(cluster)
            for executor in {executor_of(it.node_id) for it in doomed}:
                executor.kill()
            for node in doomed:
                ending_of(cluster, node)
            assert [to_spark(it).collect() for it in datasets] == first
            try:
                again = limited.collect()
            except Exception as error:  # which rows a limit takes is up to Spark
                assert "Spark now gives other rows" in str(error)
            else:
                assert again == first_limited
            del datasets, limited
        assert detached.collect() == first[1]
