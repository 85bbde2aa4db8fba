"""Spark prepares the data, and Tune searches for the best scikit-learn model on it.

spark-submit --master 'local[2]' examples/tune_sklearn.py /a/folder/that/every/host/sees
"""

import sys

from pyspark.sql import SparkSession
from ray import tune
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier

from ray_on_spark import start_cluster, to_ray


def evaluate(config, data):
    model = DecisionTreeClassifier(max_depth=config["depth"], random_state=0)
    return {"accuracy": cross_val_score(model, data[["x", "y"]], data["label"]).mean()}


spark = SparkSession.builder.appName("tune").getOrCreate()
points = spark.range(2000).selectExpr("rand(1) as x", "rand(2) as y")
points = points.selectExpr("*", "x > 0.3 and y > 0.6 as label")

with start_cluster(spark, min_workers=0):
    tuner = tune.Tuner(
        tune.with_parameters(evaluate, data=to_ray(points).to_pandas()),
        param_space={"depth": tune.grid_search([1, 2])},
        run_config=tune.RunConfig(storage_path=sys.argv[1]),
    )
    best = tuner.fit().get_best_result("accuracy", "max")
    print(f"Best depth: {best.config['depth']}, accuracy {best.metrics['accuracy']:.2f}")
