# Workers start when Ray has work, and stop when idle. Executors need at least 4 cores.
name: autoscaling
min_workers: 0
max_workers: 8
cpus: 4
idle_timeout: 2m
# Workers share their slots with Spark. Ray never takes this one slot, so a Spark query
# starts without waiting for a handover.
reserve_for_spark: 1
