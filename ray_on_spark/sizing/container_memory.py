"""Sizes nodes for a container that is killed above its limit, and says if it is too small."""

from __future__ import annotations

from dataclasses import dataclass

from ..config.model import SMALLEST_OBJECT_STORE
from ..config.units import GIB, MIB, format_size
from . import costs
from .container import Container, Host
from .costs import Cost, Measure
from .findings import Finding
from .memory_request import (
    OBJECT_STORE_SHARE,
    USEFUL_MEMORY,
    USEFUL_STORE,
    MemoryRequest,
    goes_to_disk,
    small_size_warning,
    whole_mib,
)

AMPLE_MEMORY = GIB
_RAY_KILLS_AT = 0.95  # of a cgroup's limit
_STEP = 256 * MIB
_IDLE_HEADS_AMPLE_MEMORY = 256 * MIB  # it runs no tasks, so this is for the driver to grow into
_MEASURES = {
    "once": "memory",
    "summed": "memory as YARN counts it, a shared page once for each process",
    "mapped": "virtual memory, which this YARN checks",
}


@dataclass(frozen=True)
class Limit:
    """One limit of a container, and what counts against it, in bytes."""

    measure: Measure
    per_byte: float  # what is allowed for each byte of the container's size
    sparks: float  # what the JVM and Spark's Python take, with the heap full
    rays: float  # what the node's own processes take while it runs tasks
    at_rest: float  # both, with an empty heap and no work
    store_copies: float


class ContainerBudget:
    """What one node can have of a container, under each of the container's limits."""

    def __init__(
        self,
        container: Container,
        request: MemoryRequest,
        cores: int,
        host_cores: int,
        has_dashboard: bool,
    ) -> None:
        """`cores` is the number of cores that Spark has in the container."""
        self._container, self._request = container, request
        is_head = container.role == "driver"
        python = costs.spark_python_cost(container, cores)
        node = costs.idle_node_cost(is_head, has_dashboard)

        def limit(measure: Measure, per_byte: float) -> Limit:
            def counted(cost: Cost) -> float:
                return cost.counted(measure, host_cores)

            return Limit(
                measure,
                per_byte,
                counted(costs.jvm_cost(container, is_heap_full=True) + python),
                counted(node + costs.working_node_cost(is_head, request.cpus)),
                counted(costs.jvm_cost(container, is_heap_full=False) + node + python * is_head),
                costs.copies_of_store(measure, is_head, request.cpus),
            )

        self.limits = [limit("summed", 1) if container.sums_rss else limit("once", _RAY_KILLS_AT)]
        if container.virtual_ratio:
            self.limits.append(limit("mapped", container.virtual_ratio))

    def split(self, shared_memory: float) -> tuple[int, int]:
        """Returns task memory and object store size. A size that the user gave is kept."""
        memory, store = self._request.memory, self._request.store
        if store is None:
            memory_per_store = 1 / OBJECT_STORE_SHARE - 1
            wanted = min(
                self._left(it) / (it.store_copies + memory_per_store) for it in self.limits
            )
            if memory is None:  # a small node first gets a useful store, and then ample memory
                wanted = min(wanted, max(USEFUL_STORE, self._store_beside(AMPLE_MEMORY)))
                wanted = max(wanted, min(USEFUL_STORE, self._store_beside(USEFUL_MEMORY)))
            else:
                wanted = min(wanted, self._store_beside(memory))
            wanted = min(wanted, self._request.largest_store(shared_memory))
            store = max(SMALLEST_OBJECT_STORE, whole_mib(wanted))
        left = min(self._left(it) - store * it.store_copies for it in self.limits)
        return self._request.task_memory(left), store

    def broken_limit(self, memory: int, store: int) -> Limit | None:
        """The limit that a full heap, a full store and all of `memory` would exceed, if any."""
        limit = max(self.limits, key=lambda it: self._size_for(it, memory, store))
        return limit if self._size_for(limit, memory, store) > self._container.size else None

    def limit_broken_at_rest(self) -> Limit | None:
        return next((it for it in self.limits if it.at_rest > self.allowed(it)), None)

    def needed(self, limit: Limit, memory: int, store: int) -> float:
        return (
            limit.sparks + (limit.rays + memory + store * limit.store_copies) / self._request.share
        )

    def allowed(self, limit: Limit) -> float:
        return self._container.size * limit.per_byte

    def overhead_for(self, memory: int, store: int) -> int:
        """The `memoryOverhead` that a node of this size needs, rounded up with some to spare."""
        size = max(self._size_for(it, memory, store) for it in self.limits)
        return (int(size - self._container.jvm + _STEP / 4) // _STEP + 1) * _STEP

    def _size_for(self, limit: Limit, memory: int, store: int) -> float:
        return round(self.needed(limit, memory, store) / limit.per_byte)

    def _left(self, limit: Limit) -> float:
        return (self.allowed(limit) - limit.sparks) * self._request.share - limit.rays

    def _store_beside(self, memory: int) -> float:
        return min((self._left(it) - memory) / it.store_copies for it in self.limits)


class ContainerMemory:
    """Sizes the nodes of one kind of container, and collects the reasons and the problems."""

    def __init__(
        self,
        container: Container,
        host: Host,
        *,
        cores: int = 0,
        containers_on_host: int = 1,
        has_dashboard: bool = False,
    ) -> None:
        """`cores` is the number of cores that Spark has in the container."""
        self.arithmetic: list[str] = []
        if container.manager == "yarn" and not host.yarn:
            self.arithmetic.append(
                f"The {container.role}'s node manager could not be asked for its checks. The "
                "physical one is taken to be on, and the virtual one off."
            )
        self.advice = container.advice
        self._container = container
        self._host = host
        self._cores = cores
        self._has_dashboard = has_dashboard
        # A pod has /dev/shm to itself; YARN's containers share the host's.
        self._shared = host.shared_memory / (
            containers_on_host if container.manager == "yarn" else 1
        )
        self._findings: list[Finding] = []

    def size(self, request: MemoryRequest) -> tuple[int, int, bool]:
        """Returns task memory, object store size, and whether the store is on disk."""
        budget = ContainerBudget(
            self._container, request, self._cores, self._host.cores, self._has_dashboard
        )
        shared = self._shared * request.share * 0.95  # what Ray is willing to use of it
        memory, store = budget.split(shared)
        if request.runs_tasks and not self._container.is_enforced:  # so it may as well be useful
            memory = request.memory or max(memory, USEFUL_MEMORY)
            store = request.store or max(store, USEFUL_STORE)
        self.arithmetic += [self._explain(request, budget, it) for it in budget.limits]
        if too_small := self._why_too_small(request, budget, memory, store):
            self._findings.append(too_small)
        elif request.runs_tasks and (small := small_size_warning(request, memory, store)):
            self._findings.append(Finding(small))
        if store > shared:
            self._findings.append(self._store_on_disk())
        return memory, store, goes_to_disk(request, store, shared, self._host.shared_memory * 0.95)

    def findings(self) -> list[Finding]:
        return self._findings

    def _explain(self, request: MemoryRequest, budget: ContainerBudget, limit: Limit) -> str:
        copies = f"; its store counts {limit.store_copies:g} times" * (limit.store_copies > 1)
        return (
            f"{request.who}: the {self._container.role} may use "
            f"{format_size(budget.allowed(limit))} of {_MEASURES[limit.measure]}. "
            f"Spark takes {format_size(limit.sparks)} with a full "
            f"heap, and the node's own processes {format_size(limit.rays)}{copies}."
        )

    def _why_too_small(
        self, request: MemoryRequest, budget: ContainerBudget, memory: int, store: int
    ) -> Finding | None:
        container = self._container
        ample = AMPLE_MEMORY if request.runs_tasks else _IDLE_HEADS_AMPLE_MEMORY
        overhead = budget.overhead_for(request.memory or ample, request.store or USEFUL_STORE)
        gets = ""
        if request.runs_tasks and not request.memory and memory < USEFUL_MEMORY:
            gets, memory = f" Its tasks get only {format_size(memory)}.", USEFUL_MEMORY
        danger = (
            "which may be killed under load"
            if container.is_enforced
            else "though this YARN kills none"
        )
        beside_heap = max(0, container.size - container.jvm)
        where = f"the {container.role}'s container"
        if container.is_sparks and container.is_enforced and request.given > beside_heap:
            is_fatal = True
            problem = (
                f"{request.who} asks for {format_size(request.given)} of memory and object "
                f"store, but would be killed above {format_size(beside_heap)}, which is what "
                f"{where} has beside the JVM's heap."
            )
        elif limit := budget.limit_broken_at_rest():
            is_fatal = container.is_enforced or limit.measure == "mapped"
            problem = (
                f"{request.who} does not fit in {where}. With no work at all, it and the JVM take "
                f"{format_size(limit.at_rest)} of {_MEASURES[limit.measure]}, and the limit is "
                f"{format_size(budget.allowed(limit))}."
            )
        elif limit := budget.broken_limit(memory, store):
            is_fatal = False
            problem = (
                f"{request.who} has too little room in {where}, {danger}.{gets} With "
                f"a full heap, {format_size(memory)} for tasks and a {format_size(store)} store, "
                f"it takes {format_size(budget.needed(limit, memory, store))} of "
                f"{_MEASURES[limit.measure]}, and the limit is "
                f"{format_size(budget.allowed(limit))}."
            )
        else:
            return None
        if not container.is_sparks:
            size = format_size(container.jvm + overhead)
            return Finding(f"{problem} Give that container {size}.", is_fatal=is_fatal)
        return Finding(problem, {f"spark.{container.role}.memoryOverhead": overhead}, is_fatal)

    def _store_on_disk(self) -> Finding:
        container = self._container
        problem = (
            f"The {container.role}'s /dev/shm has {format_size(self._host.shared_memory)}, too "
            "little for the object store, which may then go to disk. That is slower."
        )
        if container.manager != "kubernetes" or not container.is_sparks:
            return Finding(f"{problem} Enlarge /dev/shm.")
        volume = f"spark.kubernetes.{container.role}.volumes.emptyDir.shm"
        return Finding(
            problem, {f"{volume}.mount.path": "/dev/shm", f"{volume}.options.medium": "Memory"}
        )
