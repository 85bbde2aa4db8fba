"""Runs each node as a Spark job, and reads the application's state."""
