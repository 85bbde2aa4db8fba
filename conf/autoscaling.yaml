# Workers come with demand and go when idle. Needs executors of 4 cores or more.
name: autoscaling
min_workers: 0
max_workers: 8
cpus: 4
idle_timeout: 2m
# Workers share their slots with Spark, unless an actor or a placement group keeps them.
# This slot is never taken, so that a Spark query makes progress even then.
reserve_for_spark: 1
