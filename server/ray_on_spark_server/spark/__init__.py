"""Runs each node as a Spark job, and reads the application's state.

`jobs.SparkJobs` is the interface, which `classic_jobs` and `connect_jobs` implement.
"""
