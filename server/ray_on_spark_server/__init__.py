"""The job server: starts and stops Ray workers as Spark jobs, on calls over HTTP.

It runs in threads of the driver, and knows nothing of Ray. `nodes` defines a worker's record,
`registry` keeps those records, `http` serves the routes, whose bodies are in `wire`, and `spark`
runs the jobs.
"""
