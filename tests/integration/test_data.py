"""Transfers on one shared cluster: two Ray workers, and two slots left for Spark."""

import datetime
import gc
import random
import re

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import ray
import ray.data
import ray.experimental
from pyspark import TaskContext
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql import types as T

from ray_on_spark import start_cluster, to_ray, to_spark
from ray_on_spark.data import into_ray, transfer_context
from ray_on_spark.data.block_collector import BlockCollector
from ray_on_spark.errors import ColumnError, TransferError
from tests.support.columns import random_table
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

STORE_BYTES = 80 << 20


@pytest.fixture(scope="module")
def spark():
    zone = {"spark.sql.session.timeZone": "America/Los_Angeles"}
    with spark_session("local[4,2]", zone) as session:
        yield session


@pytest.fixture(scope="module", autouse=True)
def cluster(spark):
    with start_cluster(spark, max_workers=2, cpus=1, object_store_memory=STORE_BYTES) as started:
        yield started
        ray.shutdown()


def blocks_of(dataset):
    return dataset.to_arrow_refs()


def occupied_workers(cluster):
    nodes = cluster.status().nodes
    return {n.ray_node_id for n in nodes if n.group != "head" and not n.idle_seconds}


def nodes_holding(dataset):
    found = ray.experimental.get_object_locations(blocks_of(dataset))
    return {node for location in found.values() for node in location["node_ids"]}


def wait_until_freed(cluster):
    gc.collect()
    wait_until(lambda: not occupied_workers(cluster), "every worker to fall idle")


def test_random_schemas_survive_the_round_trip(spark):
    schema, rows = random_table(random.Random(6), nested=40, rows=40)
    df = spark.createDataFrame(spark.sparkContext.parallelize(rows, 2), schema)

    dataset = to_ray(df)
    in_ray = pa.concat_tables(ray.get(blocks_of(dataset)))
    back = to_spark(dataset)

    assert in_ray.column_names == schema.names
    for place in (0, 9, 11, 12):  # long, decimal and both timestamps, as Ray sees them
        assert in_ray.column(place).to_pylist() == [row[place] for row in rows]
    assert back.schema == schema
    assert [repr(row) for row in back.collect()] == [repr(row) for row in df.collect()]


def test_vectors_arrive_as_arrays_and_required_fields_survive_a_null_struct(spark):
    required = T.StructType().add("v", VectorUDT(), nullable=False)
    schema = T.StructType().add("features", VectorUDT()).add("inner", required)
    rows = [(Vectors.sparse(3, {1: 2.0}), None), (None, (Vectors.dense(1.0, 2.0),))]
    blocks = ray.get(blocks_of(to_ray(spark.createDataFrame(rows, schema).coalesce(1))))
    assert pa.concat_tables(blocks).to_pylist() == [
        {"features": [0, 2, 0], "inner": None},
        {"features": None, "inner": {"v": [1, 2]}},
    ]


def test_an_empty_frame_keeps_its_columns_and_pins_nothing(spark, cluster):
    df = spark.range(0, 4, 1, 2).selectExpr("id as `a.b`", "array(id) as l").where("`a.b` > 9")
    dataset = to_ray(df)
    back = to_spark(dataset)
    assert (dataset.count(), back.dtypes, back.collect()) == (0, df.dtypes, [])
    wait_until_freed(cluster)


def test_what_ray_data_makes_by_default_becomes_natural_spark_types():
    def with_numpy(batch):
        return {"id": batch["id"].astype(np.uint64), "image": np.ones((1, 2, 3), np.uint8)}

    def with_pandas(frame):
        return frame.assign(at=pd.Timestamp("2020-01-01 00:00:00.000001999"), word="a")

    dataset = ray.data.range(1).map_batches(with_numpy)
    df = to_spark(dataset.map_batches(with_pandas, batch_format="pandas"))
    assert df.dtypes == [
        ("id", "decimal(20,0)"),
        ("image", "array<array<smallint>>"),
        ("at", "timestamp_ntz"),
        ("word", "string"),
    ]
    at = datetime.datetime(2020, 1, 1, microsecond=1)
    assert [tuple(row) for row in df.collect()] == [(0, [[1, 1, 1], [1, 1, 1]], at, "a")]


def test_what_cannot_cross_is_refused_by_name(spark):
    with pytest.raises(ColumnError, match="column 'age'"):
        to_ray(spark.sql("select raise_error('ran') as never, interval '1' year as age"))
    with pytest.raises(ColumnError, match="column 'thing'"):
        to_spark(ray.data.range(1).map(lambda row: {**row, "thing": object()}))
    with pytest.raises(TypeError, match="takes a Spark DataFrame, not <class 'pandas"):
        to_ray(pd.DataFrame())


def test_a_retried_task_adds_no_rows_and_order_is_kept(spark, monkeypatch, capsys):
    def fail_once_at_the_end(batches):
        context = TaskContext.get()
        if context.partitionId() != 1:  # which is left empty
            yield from batches
        if context.partitionId() == context.attemptNumber() == 0:
            raise OSError("planned failure")

    unclaimed, claim = [], BlockCollector.claim

    def count_unclaimed(collector, names):
        blocks = claim(collector, names)
        unclaimed.append(len(collector._blocks) - len(blocks))
        return blocks

    monkeypatch.setattr(BlockCollector, "claim", count_unclaimed)
    monkeypatch.setattr(into_ray, "BLOCK_BYTES", 2 << 20)
    monkeypatch.setattr(transfer_context, "_QUIET_SECONDS", 0)
    each = 2_000_000
    dataset = to_ray(spark.range(0, 3 * each, 1, 3).mapInArrow(fail_once_at_the_end, "id long"))

    ids = np.concatenate([batch["id"] for batch in dataset.iter_batches(batch_size=None)])
    assert np.array_equal(ids, np.r_[:each, 2 * each : 3 * each])
    assert unclaimed[0] > 0, "the failed attempt delivered nothing, so this proved nothing"
    assert re.search(r"to_ray: [\d,]+ rows, \d+ MiB received", capsys.readouterr().err)


def test_blocks_live_exactly_as_long_as_something_uses_them(spark, cluster):
    wait_until_freed(cluster)
    dataset = to_ray(spark.range(0, 10, 1, 1))
    # Even ten rows stay on a worker, and only that worker is pinned.
    wait_until(lambda: len(occupied_workers(cluster)) == 1, "the empty receiver to go")
    assert occupied_workers(cluster) <= nodes_holding(dataset)

    to_spark(dataset).where("id > 6").createOrReplaceTempView("kept")
    del dataset
    for _ in range(2):
        into_ray.leases.sweep()
        assert [row.id for row in spark.table("kept").collect()] == [7, 8, 9]

    spark.catalog.dropTempView("kept")
    wait_until_freed(cluster)


def test_more_than_the_object_stores_hold_is_spilled(spark, cluster):
    rows = 3 * STORE_BYTES // 4096
    df = spark.range(0, rows, 1, 2).selectExpr("id", "repeat(md5(string(id)), 128) as text")
    dataset = to_ray(df)
    back = to_spark(dataset)

    def summary(frame):
        return frame.select(F.count("*"), F.bit_xor(F.xxhash64("*"))).first()

    assert dataset.size_bytes() > 2 * STORE_BYTES
    beyond = dataset.size_bytes() - 2 * STORE_BYTES
    wait_until(lambda: cluster.status().spilled_bytes >= beyond, "the workers to report it")
    status = cluster.status()
    assert status.resources["object_store_memory"].total == 2 * STORE_BYTES
    assert re.search(
        r"160 MiB in the workers' stores, .* the head's, [\d.]+ MiB spilled", str(status)
    )
    assert summary(back) == summary(df)
    # Spark must not mistake it for a small table, and broadcast it through the driver.
    join = back.join(spark.range(10**9), "id")
    assert "Broadcast" not in join._jdf.queryExecution().executedPlan().toString()


def test_a_lost_node_is_an_error_and_never_a_short_result(spark, cluster):
    dataset = to_ray(spark.range(0, 100, 1, 2))
    df = to_spark(dataset)
    holders = nodes_holding(dataset)
    for node in ray.nodes():
        if node["NodeID"] in holders:
            raylet_of(node).kill()

    with pytest.raises(Exception, match=r"to_spark: block \d cannot be read from the Ray node"):
        wait_until(lambda: df.count() != 100, "the block servers to die with their nodes")
    with pytest.raises(TransferError, match="lost"):
        to_spark(dataset)


def raylet_of(node):
    """Found by the port that this cluster's own node reports."""
    (pid,) = {
        connection.pid
        for connection in psutil.net_connections("tcp")
        if connection.status == "LISTEN" and connection.laddr.port == node["NodeManagerPort"]
    }
    return psutil.Process(pid)
