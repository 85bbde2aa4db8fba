"""scikit-learn spreads a grid search over Ray's workers, through joblib.

spark-submit --master 'local[2]' examples/joblib_search.py
"""

import joblib
from pyspark.sql import SparkSession
from ray.util.joblib import register_ray
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from ray_on_spark import start_cluster

spark = SparkSession.builder.appName("joblib").getOrCreate()
register_ray()

with start_cluster(spark, min_workers=0), joblib.parallel_config(backend="ray", n_jobs=-1):
    search = GridSearchCV(SVC(), {"gamma": [0.001, 0.01]}).fit(*load_digits(return_X_y=True))
print(f"Best gamma: {search.best_params_['gamma']}, accuracy {search.best_score_:.2f}")
