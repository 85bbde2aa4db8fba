"""Makes the code in `remote` travel by value, and places it on Ray nodes."""

from typing import Any

import pyspark.cloudpickle
import ray
import ray.cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_on_spark.data import remote
from ray_on_spark.node.ray_private.ray_data import needed_store

# Each engine has its own copy of cloudpickle. Registering a package covers its modules.
for _code in (remote, needed_store):
    pyspark.cloudpickle.register_pickle_by_value(_code)
    ray.cloudpickle.register_pickle_by_value(_code)


def on_node(code: Any, ray_node_id: str, **options: Any) -> Any:
    """A class or function, ready for `.remote()` on that node even if all its CPUs are taken."""
    placement = NodeAffinitySchedulingStrategy(ray_node_id, soft=False)
    return ray.remote(code).options(num_cpus=0, scheduling_strategy=placement, **options)
