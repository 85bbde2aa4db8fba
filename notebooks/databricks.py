# Databricks notebook source
# MAGIC %md
# MAGIC # Ray on a Databricks cluster
# MAGIC You need a Machine Learning runtime, 16.4 or later, in dedicated access mode. That runtime
# MAGIC already has Spark and Ray, so the next cell installs this package without its dependencies.
# MAGIC Change the path to that of your own wheel.

# COMMAND ----------

# MAGIC %pip install --no-deps /Workspace/Shared/ray_on_spark-0.1.0-py3-none-any.whl

# COMMAND ----------

# MAGIC %pip install "cheroot>=11.1.2" rich

# COMMAND ----------

# MAGIC %restart_python

# COMMAND ----------

import ray

from ray_on_spark import plan_cluster, start_cluster

plan_cluster(min_workers=0, max_workers=2)

# COMMAND ----------

# MAGIC %md
# MAGIC The next cell is safe to run again. The cluster closes by itself once neither the notebook
# MAGIC nor Ray has been used for 30 minutes.

# COMMAND ----------

cluster = start_cluster(min_workers=0, max_workers=2)
ray.init(ignore_reinit_error=True)
cluster

# COMMAND ----------


@ray.remote
def square(n):
    return n * n


print(sum(ray.get([square.remote(n) for n in range(100)])))
cluster.status()

# COMMAND ----------

cluster.close()
