"""What `to_ray` and `to_spark` need of Ray's private interfaces."""
