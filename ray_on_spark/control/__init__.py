"""The control loop, which makes every decision about a cluster's nodes.

Start with `loop`. Each pass builds a `state.ClusterState`, gives it to the `policies`, and carries
out the `actions` that they return. Only `ray_client` and `spark_client` wait for an engine, each in
a thread of its own.
"""
