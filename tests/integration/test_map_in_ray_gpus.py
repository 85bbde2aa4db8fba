"""`map_in_ray` where a GPU worker has the only executor's slots. The GPUs are only numbers."""

import os

import pytest

from ray_on_spark import map_in_ray
from tests.support.clusters import small_cluster
from tests.support.sparks import spark_session

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    script = tmp_path_factory.mktemp("gpus") / "find.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0", "1"]}'\n""")
    script.chmod(0o755)
    conf = {
        "spark.worker.resource.gpu.amount": "2",
        "spark.worker.resource.gpu.discoveryScript": str(script),
        "spark.executor.resource.gpu.amount": "2",
        "spark.task.resource.gpu.amount": "1",
    }
    with spark_session("local-cluster[1,2,1024]", conf, executors=1) as session:
        yield session


def devices(spark, **options):
    def note(batch):
        return {"id": batch["id"], "gpu": [os.environ["CUDA_VISIBLE_DEVICES"]] * len(batch)}

    return map_in_ray(spark.range(0, 12, 1, 12), note, "id long, gpu string", **options)


def test_a_worker_with_the_whole_executor_lends_its_slots_to_the_tasks_that_feed_it(spark):
    with small_cluster(spark, cpus=2, gpus=2, min_workers=0, max_workers=1) as cluster:
        df = devices(spark, num_gpus=1, concurrency=2)
        for _ in range(2):
            rows = df.collect()
            assert [it.id for it in rows] == list(range(12))
        assert {it.gpu for it in rows} <= {"0", "1"}, "each actor sees one"
        assert not cluster.status().ended_nodes


def test_workers_that_cannot_park_leave_spark_one_of_their_slots(spark):
    with small_cluster(spark, cpus=1, gpus=1, max_workers=2):
        assert devices(spark, num_gpus=1, concurrency=2).count() == 12
