# Two groups of workers. Pending work adds workers only to a group that can run it.
# Spark must schedule the GPUs, so set spark.executor.resource.gpu.amount and
# spark.executor.resource.gpu.discoveryScript.
name: cpu-and-gpu
cpus: 4          # the default for both groups
max_workers: 10  # the most workers in both groups together
groups:
  cpu:
    min_workers: 1
    max_workers: 8
  gpu:
    gpus: 1
    min_workers: 0
    max_workers: 4
    idle_timeout: 10m    # models are slow to load again
    resources: {a10: 1}  # for @ray.remote(resources={"a10": 1})
    labels: {tier: gpu}  # for @ray.remote(label_selector={"tier": "gpu"})
