"""`ray.data.from_spark` and `Dataset.to_spark` on a real cluster, without RayDP."""

import gc
import sys

import pytest
import ray
import ray.data
from pyspark.sql import SparkSession

from ray_on_spark import setup_ray_cluster, shutdown_ray_cluster, start_cluster
from ray_on_spark.platforms.base import Platform
from tests.support.sparks import spark_session


def ids(frame):
    return sorted(row.id for row in frame.collect())


def test_rays_own_calls_work_for_as_long_as_a_cluster_runs(monkeypatch):
    @ray.remote(num_cpus=0, max_calls=1)
    def halve_without_us(pickled):
        for name in [it for it in sys.modules if it.startswith("ray_on_spark")] + ["ray_on_spark"]:
            sys.modules[name] = None
        dataset = ray.cloudpickle.loads(pickled)
        return dataset.map_batches(lambda batch: {"id": batch["id"] // 2}).take_batch()["id"]

    with spark_session("local[3]") as spark:
        source = spark.range(6)
        setup_ray_cluster(max_worker_nodes=1, num_cpus_worker_node=1)
        try:
            ours = ray.data.from_spark(source)
            doubled = ours.map_batches(lambda batch: {"id": batch["id"] * 2})
            assert ids(doubled.to_spark(spark)) == [0, 2, 4, 6, 8, 10]
            assert ids(ray.data.range(3).to_spark(SparkSession.getActiveSession())) == [0, 1, 2]
            halved = ray.get(halve_without_us.remote(ray.cloudpickle.dumps(ours)))
            assert list(halved) == [0, 0, 1, 1, 2, 2]
            assert ours.to_spark(spark, schema="id tinyint").dtypes == [("id", "tinyint")]

            sibling = spark.newSession()
            ours.to_spark(sibling).createTempView("numbers")
            gc.collect()
            assert ids(sibling.table("numbers")) == list(range(6))
            assert [it.name for it in spark.catalog.listTables("global_temp")] == []
        finally:
            shutdown_ray_cluster()
        with pytest.raises(ModuleNotFoundError, match="raydp"):
            ray.data.from_spark(source)

        def fail_at_the_last_step(*_):
            with pytest.raises(TypeError, match="to_ray takes"):
                ray.data.from_spark("no DataFrame")
            raise RuntimeError("the platform objects")

        monkeypatch.setattr(Platform, "on_started", fail_at_the_last_step)
        with pytest.raises(RuntimeError, match="the platform objects"):
            start_cluster(spark, min_workers=0, max_workers=1, dashboard=False)
        with pytest.raises(ModuleNotFoundError, match="raydp"):
            ray.data.from_spark(source)
