"""Two Ray Train workers fit XGBoost to a Spark table, and Spark scores with the model.

spark-submit --master spark://master:7077 examples/train_xgboost.py /a/folder/that/every/host/sees
"""

import socket
import sys

import pandas
import ray.train
import xgboost
from pyspark.sql import SparkSession, functions
from ray.train.xgboost import RayTrainReportCallback, XGBoostTrainer

from ray_on_spark import start_cluster, to_ray


def train():
    shard = ray.train.get_dataset_shard("train").materialize().to_pandas()
    print(f"Training with {len(shard)} rows on {socket.gethostname()}")
    matrix = xgboost.DMatrix(shard[["x", "y"]], shard["label"])
    xgboost.train({"objective": "binary:logistic"}, matrix, callbacks=[RayTrainReportCallback()])


spark = SparkSession.builder.appName("train").getOrCreate()
points = spark.range(10_000).selectExpr("rand(1) as x", "rand(2) as y")
points = points.selectExpr("*", "int(x + y > 1) as label")

with start_cluster(spark, min_workers=0):
    result = XGBoostTrainer(
        train,
        datasets={"train": to_ray(points)},
        scaling_config=ray.train.ScalingConfig(num_workers=2, placement_strategy="STRICT_SPREAD"),
        run_config=ray.train.RunConfig(storage_path=sys.argv[1]),
    ).fit()
model = RayTrainReportCallback.get_model(result.checkpoint)


@functions.pandas_udf("double")
def predict(features):
    return pandas.Series(model.inplace_predict(features))


scored = points.withColumn("score", predict(functions.struct("x", "y")))
print(f"Right in Spark: {scored.where('round(score) = label').count()} of {scored.count()}")
