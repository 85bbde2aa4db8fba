"""Time a default `map_batches` over many columns, against a plain Dataset of the same blocks.

python -m benchmarks.wide_tables [--columns 100 400 2000] [--rows 100 10000] [--runs 7]
"""

import argparse
import logging
import statistics
import time
from typing import Any

import ray
import ray.data
from pyspark.sql import DataFrame, SparkSession

from ray_on_spark import start_cluster, to_ray
from tests.support.sparks import spark_session


def table(spark: SparkSession, columns: int, rows: int) -> DataFrame:
    """Doubles and bigints in turn, each with one null."""
    kinds = ("double", "bigint")
    cells = (f"{kinds[it % 2]}(if(id = {it % rows}, null, id)) as c{it}" for it in range(columns))
    return spark.range(0, rows, 1, 1).selectExpr(*cells)


def seconds(dataset: Any) -> float:
    began = time.monotonic()
    dataset.map_batches(lambda batch: {f"half {it}": batch[it] / 2 for it in batch}).materialize()
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=[100, 400, 2000])
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    with spark_session("local[2]") as spark, start_cluster(spark, progress=False):
        print("| Columns | Rows | From `to_ray` (s) | Plain (s) | Ratio |")
        for columns in options.columns:
            for rows in options.rows:
                ours = to_ray(table(spark, columns, rows))
                pair = ours, ray.data.from_arrow_refs(ours.to_arrow_refs())
                # In turns, so that the machine's noise falls on both. The first round warms up.
                rounds = [[seconds(it) for it in pair] for _ in range(options.runs + 1)][1:]
                exact, plain = map(statistics.median, zip(*rounds, strict=True))
                print(
                    f"| {columns:,} | {rows:,} | {exact:.2f} | {plain:.2f} | {exact / plain:.2f} |"
                )


if __name__ == "__main__":
    main()
