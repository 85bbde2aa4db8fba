"""Spark makes a table, Ray starts workers to score it, and Spark adds up the scores.

docs/platforms.md shows how to submit this script to YARN and to Kubernetes.
"""

from pyspark.sql import SparkSession, functions

from ray_on_spark import start_cluster, to_ray, to_spark


def score(batch):
    return {"id": batch["id"], "score": batch["id"] % 10}


spark = SparkSession.builder.appName("spark-and-ray").getOrCreate()

with start_cluster(spark, min_workers=0):
    scores = to_spark(to_ray(spark.range(100_000)).map_batches(score))
    rows, total = scores.agg(functions.count("*"), functions.sum("score")).first()
    print(f"{rows} rows scored, {total} in all")
