"""The real registry, engine clients, policies and loop, against a model of Spark and Ray.

A *history* is a seeded list of steps, such as resizes, new work and faults. After its last step
the faults stop, and the cluster must come to rest at its bounds and then close cleanly.

histories   makes a history from a seed, and shrinks one that fails
world       plays one history
invariants  what must hold after every step
timeline, network, spark, worker, ray   the model
"""
