# One small worker, for a laptop or a test run:
#   ray-on-spark run --config conf/local.yaml examples/count_primes.py 200000
max_workers: 1
cpus: 1
object_store_memory: 256m  # sizes are as in Spark: 256m is 256 MiB
dashboard: false           # the dashboard takes a few seconds of CPU to start
