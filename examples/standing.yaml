# A cluster that waits for `ray job submit`, and holds no Spark slot while it has no job.
name: standing
min_workers: 0
head_node_options:
  dashboard_port: 8265
