"""The arithmetic of one node in a container, under each limit that the container has."""

from __future__ import annotations

from dataclasses import dataclass

from ..config.model import SMALLEST_OBJECT_STORE
from ..config.units import GIB, MIB
from . import costs
from .container import Container
from .costs import Cost, Measure
from .memory_request import OBJECT_STORE_SHARE, USEFUL_MEMORY, USEFUL_STORE, Wish, whole_mib

AMPLE_MEMORY = GIB
_RAY_KILLS_AT = 0.95  # of a cgroup's limit
_STEP = 256 * MIB


@dataclass(frozen=True)
class Limit:
    measure: Measure
    per_byte: float  # of the container's size
    sparks: float  # what the JVM and Spark's Python take, with the heap full
    rays: float  # what the node's own processes take, at work
    at_rest: float  # both, with an empty heap and no work
    store_copies: float


class Room:
    def __init__(
        self, container: Container, wish: Wish, cores: int, host_cores: int, has_dashboard: bool
    ) -> None:
        """`cores` are Spark's in the container."""
        self._container, self._wish = container, wish
        is_head = container.role == "driver"
        python = costs.of_sparks_python(container, cores)
        node = costs.of_idle_node(is_head, has_dashboard)

        def limit(measure: Measure, per_byte: float) -> Limit:
            def counted(cost: Cost) -> float:
                return cost.counted(measure, host_cores)

            return Limit(
                measure,
                per_byte,
                counted(costs.of_jvm(container, is_heap_full=True) + python),
                counted(node + costs.of_work(is_head, wish.cpus)),
                counted(costs.of_jvm(container, is_heap_full=False) + node + python * is_head),
                costs.copies_of_store(measure, is_head, wish.cpus),
            )

        self.limits = [limit("summed", 1) if container.sums_rss else limit("once", _RAY_KILLS_AT)]
        if container.virtual_ratio:
            self.limits.append(limit("mapped", container.virtual_ratio))

    def split(self, shared_memory: float) -> tuple[int, int]:
        """Task memory and object store. What the user gave stands."""
        memory, store = self._wish.memory, self._wish.store
        if store is None:
            memory_per_store = 1 / OBJECT_STORE_SHARE - 1
            wanted = min(
                self._left(it) / (it.store_copies + memory_per_store) for it in self.limits
            )
            if memory is None:  # a small node gets a useful store, and then ample memory
                wanted = min(wanted, max(USEFUL_STORE, self._store_beside(AMPLE_MEMORY)))
                wanted = max(wanted, min(USEFUL_STORE, self._store_beside(USEFUL_MEMORY)))
            else:
                wanted = min(wanted, self._store_beside(memory))
            wanted = min(wanted, self._wish.largest_store(shared_memory))
            store = max(SMALLEST_OBJECT_STORE, whole_mib(wanted))
        left = min(self._left(it) - store * it.store_copies for it in self.limits)
        return self._wish.task_memory(left), store

    def broken_limit(self, memory: int, store: int) -> Limit | None:
        """With the heap full, the store full and all of `memory` in use."""
        limit = max(self.limits, key=lambda it: self._size_for(it, memory, store))
        return limit if self._size_for(limit, memory, store) > self._container.size else None

    def limit_broken_at_rest(self) -> Limit | None:
        return next((it for it in self.limits if it.at_rest > self.allowed(it)), None)

    def needed(self, limit: Limit, memory: int, store: int) -> float:
        return limit.sparks + (limit.rays + memory + store * limit.store_copies) / self._wish.share

    def allowed(self, limit: Limit) -> float:
        return self._container.size * limit.per_byte

    def overhead_for(self, memory: int, store: int) -> int:
        size = max(self._size_for(it, memory, store) for it in self.limits)
        return (int(size - self._container.jvm + _STEP / 4) // _STEP + 1) * _STEP

    def _size_for(self, limit: Limit, memory: int, store: int) -> float:
        return round(self.needed(limit, memory, store) / limit.per_byte)

    def _left(self, limit: Limit) -> float:
        return (self.allowed(limit) - limit.sparks) * self._wish.share - limit.rays

    def _store_beside(self, memory: int) -> float:
        return min((self._left(it) - memory) / it.store_copies for it in self.limits)
