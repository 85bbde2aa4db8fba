"""The CPUs that a cluster can have, for libraries that size themselves by those it has."""

from __future__ import annotations

import time

from ray_on_spark_server.nodes import Slot, State

from ..config.units import counted
from ..control.explanations import is_scaling
from ..errors import ConfigError, WorkerTimeoutError
from .operations import Operations

_SECONDS_BETWEEN_CHECKS = 0.5
_SECONDS_TO_SEE_NO_GROWTH = 5.0


class Capacity:
    """Answers the patches of joblib, `Pool` and Ray Data about the cluster at `address`."""

    def __init__(self, address: str, operations: Operations, timeout: float) -> None:
        self.address = address
        self._operations = operations
        self._timeout = timeout

    def most_cpus(self) -> int:
        """The CPUs of the head and of as many workers as the bounds allow, largest first."""
        cluster = self._operations.observer.cluster_state()
        workers = [it.shape.cpus for it in cluster.groups.values() for _ in range(it.max_workers)]
        largest = sorted(workers, reverse=True)[: cluster.registry.bounds.max_nodes]
        return cluster.settings.plan.head.cpus + sum(largest)

    def can_get_cpus(self) -> bool:
        """Whether a worker that is parked, starting or not yet asked for could bring more."""
        registry = self._operations.registry
        bounds = registry.snapshot().bounds
        most = sum(it.max_nodes for it in bounds.groups.values())
        holding = sum(it.slot is Slot.HOLDING for it in registry.nodes(State.RUNNING))
        return holding < min(most, bounds.max_nodes or most)

    def grow_to(self, cpus: int) -> None:
        """Returns when the cluster has that many CPUs, or has some and will get no more."""
        import ray

        if not 0 < cpus <= (most := self.most_cpus()):
            raise ConfigError(
                f"A pool needs a CPU for each of its processes, here {max(cpus, 1)}, and this Ray "
                f"cluster can have {counted(most, 'CPU')}. Ask for fewer, or raise max_workers."
            )
        # A pending placement group makes the autoscaler add workers.
        demand = ray.util.placement_group([{"CPU": 1}] * cpus) if _cpus_now() < cpus else None
        began = last_growth = time.monotonic()
        try:
            while _cpus_now() < cpus and (now := time.monotonic()) - began < self._timeout:
                if is_scaling(self._operations.observer.cluster_state()):
                    last_growth = now
                elif now - last_growth > _SECONDS_TO_SEE_NO_GROWTH:
                    break
                time.sleep(_SECONDS_BETWEEN_CHECKS)
        finally:
            if demand:
                ray.util.remove_placement_group(demand)
        if not _cpus_now():
            raise WorkerTimeoutError(
                f"No Ray worker came for the pool within {time.monotonic() - began:.0f} s. "
                "cluster.status() says why."
            )


def _cpus_now() -> float:
    import ray

    return float(ray.cluster_resources().get("CPU", 0))
