"""The real registry, readers, policies and loop, against a model of Spark and Ray.

histories  what happens to a cluster, from a seed, and how a failing history is shrunk
world      plays one history
invariants what must hold after every step
timeline, network, spark, worker, ray   the model
"""
