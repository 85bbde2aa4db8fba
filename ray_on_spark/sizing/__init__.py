"""Works out the size and number of Ray nodes that fit into a Spark application.

`probe` asks one executor what its host has. `grant` combines that with Spark's settings into what
the application was granted. `planner` fits the user's settings to the grant, and returns a `plan`.
A node's memory is sized by `container_memory` where a container limits it, and by `host_memory`
elsewhere. Only `probe` calls Spark; the rest are pure functions.
"""
