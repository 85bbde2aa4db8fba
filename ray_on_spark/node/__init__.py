"""One Ray node on one host.

    owner --pipe--> supervisor --> boot (`ray start`) --> Ray

The head's owner is the driver. A worker's is its keeper, to which each Spark task that holds a
slot for it stays connected. Where a worker cannot outlive its task, the keeper runs in the task.

This package travels to executors under another name, so it uses relative imports, and only the
standard library and what Ray brings.
"""
