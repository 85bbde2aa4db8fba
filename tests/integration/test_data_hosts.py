"""A transfer across two hosts that share no folder, each with an executor and a Ray worker."""

import contextlib
import os
import socket
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
import ray
import ray.experimental
from pyspark import TaskContext

from ray_on_spark import start_cluster, to_ray, to_spark
from tests.support.hosts import standalone_cluster
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

ROWS_EACH = 500_000
SPECULATION = {
    "spark.speculation": "true",
    "spark.speculation.quantile": "0.5",
    "spark.speculation.multiplier": "1.1",
    "spark.speculation.efficiency.enabled": "false",
}


@contextlib.contextmanager
def one_slot_taken_on_each_host(spark, hosts):
    """Makes Spark put the next two tasks on different hosts."""

    def stay_if_first_on_host(_):
        with contextlib.suppress(FileExistsError):
            os.mkdir("/tmp/taken")
            time.sleep(600)

    def run():
        context.addJobTag("taken")
        with contextlib.suppress(Exception):  # cancelled
            context.parallelize([0], 1).foreach(stay_if_first_on_host)

    def every_host_is_taken():
        taken = sum((host.tmp / "taken").exists() for host in hosts)
        if taken < len(hosts) and sum(job.is_alive() for job in jobs) <= taken:
            jobs.append(threading.Thread(target=run))  # Spark picks its host at random
            jobs[-1].start()
        return taken == len(hosts)

    context, jobs = spark.sparkContext, []
    try:
        wait_until(every_host_is_taken, "a task on each host")
        yield
    finally:
        context.cancelJobsWithTag("taken")
        for job in jobs:
            job.join()


def test_blocks_stay_on_their_host_and_speculation_adds_no_rows(monkeypatch):
    def name_host_and_stall_once(batches):
        context = TaskContext.get()
        for batch in batches:
            hosts = pa.repeat(socket.gethostname(), batch.num_rows)
            attempts = pa.repeat(context.attemptNumber(), batch.num_rows)
            yield pa.record_batch([batch["id"], hosts, attempts], ["id", "host", "attempt"])
        if context.partitionId() == context.attemptNumber() == 0:
            time.sleep(600)

    monkeypatch.setattr("ray_on_spark.data.to_ray.BLOCK_BYTES", 2 << 20)
    with contextlib.ExitStack() as stack:
        site = stack.enter_context(standalone_cluster())
        spark = stack.enter_context(spark_session(site.master_url, site.conf(SPECULATION), 2))
        with one_slot_taken_on_each_host(spark, site.hosts):
            stack.enter_context(
                start_cluster(spark, max_workers=2, cpus=1, object_store_memory="100m")
            )
        stack.callback(ray.shutdown)

        df = spark.range(0, 2 * ROWS_EACH, 1, 2).mapInArrow(
            name_host_and_stall_once, "id long, host string, attempt long"
        )
        dataset = to_ray(df)

        references = dataset.to_arrow_refs()
        locations = ray.experimental.get_object_locations(references)
        names = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
        blocks = ray.get(references)
        for reference, block in zip(references, blocks, strict=True):
            holders = {names[node] for node in locations[reference]["node_ids"]}
            assert block["host"][0].as_py() in holders
        table = pa.concat_tables(blocks)
        assert np.array_equal(table["id"], np.arange(2 * ROWS_EACH))
        assert table["attempt"][0].as_py() == 1, "the speculative attempt should have won"

        # One task reads every block, so some of them cross between the hosts.
        assert to_spark(dataset).coalesce(1).selectExpr("count(*)", "sum(id)").first() == (
            2 * ROWS_EACH,
            sum(range(2 * ROWS_EACH)),
        )
