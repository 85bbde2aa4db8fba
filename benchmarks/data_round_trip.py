"""Time a DataFrame's round trip through Ray by each route, and watch the driver's memory.

python -m benchmarks.data_round_trip [--megabytes 1000] [--routes direct parquet ...]
"""

import argparse
import contextlib
import gc
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import ray.data
from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks.data_trials import driver_growth, read_every_value
from ray_on_spark import start_cluster, to_ray, to_spark
from tests.support.sparks import spark_session

ROW_BYTES = 250  # in Arrow
COLUMNS = [
    "id",
    "if(id % 10 = 0, null, hash(id)) as count",
    "rand(1) as score",
    "cast(rand(2) * 1e9 as decimal(20, 4)) as price",
    "id % 3 = 0 as flag",
    "date_add(date'2020-01-01', cast(id % 2000 as int)) as day",
    "timestamp_micros(1600000000000000 + id * 7919) as seen",
    "md5(string(id)) as name",
    "unhex(sha1(string(id))) as digest",
    "named_struct('key', xxhash64(id), 'city', concat('city-', id % 1000)) as place",
    f"array({', '.join(f'float(rand({10 + place}))' for place in range(28))}) as embedding",
]
SPARK_SETTINGS = {
    "spark.executor.memory": "3g",
    "spark.executor.extraJavaOptions": "",
    # The routes through the driver fail without these three.
    "spark.driver.memory": "6g",
    "spark.driver.maxResultSize": "0",
    "spark.rpc.message.maxSize": "1024",
    "spark.sql.execution.arrow.pyspark.enabled": "true",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.session.timeZone": "UTC",
}


@dataclass
class Route:
    into_ray: Callable[[DataFrame], Any]
    into_spark: Callable[[Any], DataFrame]


@dataclass
class Result:
    seconds_in: float
    seconds_out: float
    python_growth: float
    jvm_growth: float
    intact: bool

    @property
    def seconds(self) -> float:
        return self.seconds_in + self.seconds_out


def routes(spark: SparkSession, folder: str) -> dict[str, Route]:
    def through_parquet(df: DataFrame) -> Any:
        path = tempfile.mkdtemp(dir=folder)
        df.write.parquet(path, mode="overwrite")
        return ray.data.read_parquet(path).materialize()

    def back_through_parquet(dataset: Any) -> DataFrame:
        path = tempfile.mkdtemp(dir=folder)
        dataset.write_parquet(path)
        return spark.read.parquet(path)

    return {
        "direct": Route(to_ray, to_spark),
        "parquet": Route(through_parquet, back_through_parquet),
        "toArrow": Route(
            lambda df: ray.data.from_arrow(df.toArrow()),
            lambda ds: spark.createDataFrame(pa.concat_tables(ray.get(ds.to_arrow_refs()))),
        ),
        "toPandas": Route(
            lambda df: ray.data.from_pandas(df.toPandas()),
            lambda ds: spark.createDataFrame(ds.to_pandas()),
        ),
    }


@contextlib.contextmanager
def cached_frame(spark: SparkSession, megabytes: int) -> Iterator[DataFrame]:
    """Cached, so that no route is charged for making the rows."""
    df = spark.range(0, megabytes * 10**6 // ROW_BYTES, 1, 8).selectExpr(*COLUMNS).cache()
    df.count()
    yield df
    df.unpersist(blocking=True)


def fingerprint(df: DataFrame) -> Any:
    return df.select(functions.count("*"), functions.bit_xor(functions.xxhash64("*"))).first()


def measure(route: Route, df: DataFrame, check: bool = True) -> Result:
    gc.collect()
    with driver_growth() as growth:
        began = time.monotonic()
        dataset = route.into_ray(df)
        arrived = time.monotonic()
        back = route.into_spark(dataset)
        read_every_value(back)
        returned = time.monotonic()
    intact = check and tuple(fingerprint(back)) == tuple(fingerprint(df))
    return Result(arrived - began, returned - arrived, growth[0], growth[1], intact)


def show(name: str, megabytes: int, result: Result) -> None:
    print(
        f"| {name} | {megabytes} | {result.seconds_in:.1f} | {result.seconds_out:.1f} "
        f"| {result.seconds:.1f} | {result.python_growth:.0f} | {result.jvm_growth:.0f} "
        f"| {'yes' if result.intact else 'no'} |",
        flush=True,
    )


def compare(
    spark: SparkSession, chosen: dict[str, Route], megabytes: int, scale: list[int]
) -> None:
    with cached_frame(spark, 20) as df:
        for route in chosen.values():  # start each route's processes, and warm the JVMs
            measure(route, df, check=False)
    print("| Route | MB | In (s) | Out (s) | Both (s) | Python (+MB) | JVM (+MB) | Intact |")
    for size in scale:
        with cached_frame(spark, size) as df:
            show("direct", size, measure(Route(to_ray, to_spark), df))
    with cached_frame(spark, megabytes) as df:
        for name, route in chosen.items():
            try:
                show(name, megabytes, measure(route, df))
            except Exception as error:
                print(f"| {name} | {megabytes} | failed: {str(error)[:200]!r} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--scale", type=int, nargs="*", default=[200, 2000])
    # toPandas is run alone: once the others have grown the heaps, it needs more than 23 GB.
    parser.add_argument("--routes", nargs="+", default=["direct", "parquet", "toArrow"])
    options = parser.parse_args()
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        spark_session("local-cluster[2,2,3072]", SPARK_SETTINGS, executors=2) as spark,
        start_cluster(spark, max_workers=2, cpus=1, object_store_memory="2g") as cluster,
    ):
        ray.init(address=cluster.address)
        known = routes(spark, folder)
        chosen = {name: known[name] for name in options.routes}
        compare(spark, chosen, options.megabytes, options.scale)


if __name__ == "__main__":
    main()
