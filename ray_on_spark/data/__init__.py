"""DataFrame to Dataset and back. The public functions are in `ray_on_spark.api`."""
