"""The loop that steers a cluster: observe, decide, act, report."""
