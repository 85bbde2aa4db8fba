"""Connects Ray's autoscaler to the job server.

Ray decides how many workers it wants. `provider.py` passes those decisions to the job server,
`ray_config.py` writes the autoscaler's settings, and `monitor.py` is its process's entry point.
"""
