# For a Databricks notebook: start_cluster(config="conf/databricks.yaml")
# The local disk, the link to the dashboard and automatic shutdown are set up for you.
min_workers: 1
max_workers: 4
idle_timeout: 5m
startup_timeout: 10m  # an autoscaling Databricks cluster may first have to add a machine
# Each node copies its logs here when it stops. Use any mounted path, such as a volume.
collect_log_to_path: /dbfs/ray-logs
env:
  TOKENIZERS_PARALLELISM: false
  # HF_TOKEN:  # a name without a value passes on the driver's value
