"""Runs one Ray node, the head or a worker, on one host.

These are the processes, with the module that each one runs:

    The head, on the driver's host          A worker, on an executor's host

    driver (owner.py)                       Spark's Python worker (task.py)
    └─ supervisor (supervisor.py)           └─ node agent (agent.py, owner.py)
       └─ boot (boot.py), which stays          └─ supervisor (supervisor.py)
          as the head proxy (head/)               └─ boot (boot.py), which stays
          ├─ GCS                                     as Ray's log monitor
          ├─ raylet                                  └─ raylet
          ├─ Ray's autoscaler                           ├─ Ray's Python workers
          └─ dashboard, client server                   ├─ Ray's dashboard agent
             and log monitor                            └─ Ray's runtime-env agent

- The owner starts a node and decides when it stops. The head's owner is the driver, and a
  worker's is its node agent, which takes its instructions from the job server.
- The supervisor kills the node's processes and removes its folder, even if the owner is killed.
- If the logs go to a store, a process that outlives the node uploads them (log_upload.py).
- The boot process runs `ray start`. Ray's services, but not its Python workers, run in copies
  of that process (ray_compat/preforked_services.py).
- Spark tasks hold a worker's slots, and stay connected to its node agent (slots.py). The node
  agent outlives them, which is how a worker is parked. If a worker cannot be parked, its node
  agent runs inside the Spark task.

This package is shipped to executors under another name (packaging.py). It must therefore use
relative imports, and only the standard library and what comes with Ray. The one exception is
PyArrow in log_upload.py, which runs only if the user has named a store.
"""
