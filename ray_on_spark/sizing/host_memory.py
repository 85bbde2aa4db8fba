"""Sizes nodes that share a host with Spark, where no container limits their memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..config.model import SMALLEST_OBJECT_STORE
from ..config.units import GIB, MIB, counted, format_size
from ..errors import ConfigError
from .container import Host
from .findings import Finding
from .grant import Grant
from .memory_request import (
    OBJECT_STORE_SHARE,
    USEFUL_MEMORY,
    MemoryRequest,
    goes_to_disk,
    small_size_warning,
    too_little_memory,
    whole_mib,
)

USABLE = 0.8  # the rest is for the OS, Ray's own processes and Spark's Python workers
# A JVM seldom fills its heap. If the heap would leave Ray less than half, Ray takes this share.
_SHARE_BESIDE_A_LARGE_HEAP = 0.55
_SMALLEST_HEAP = 512 * MIB


@dataclass(frozen=True)
class Budget:
    """The memory that Ray may use beside one executor or the driver, in bytes."""

    memory: int  # what Ray is given by default
    shared_memory: int
    hard_limit: int | None  # above this the kernel kills the executor
    arithmetic: str  # how `memory` was worked out, in words
    setting: str  # how to get more, in words
    usable: int = 0  # all usable memory, if Ray's part overlaps the JVM's heap; otherwise 0

    def share(self, fraction: float) -> Budget:
        memory, shared = int(self.memory * fraction), int(self.shared_memory * fraction)
        usable = int(self.usable * fraction)
        return replace(self, memory=memory, shared_memory=shared, usable=usable)

    def split(self, request: MemoryRequest) -> tuple[int, int]:
        """Returns task memory and object store size. A size that the user gave is kept."""
        if (store := request.store) is None:
            wanted = min(
                self.memory * OBJECT_STORE_SHARE, request.largest_store(self.shared_memory)
            )
            if request.memory is not None:
                wanted = min(wanted, max(self.memory, self.usable) - request.memory)
            store = max(SMALLEST_OBJECT_STORE, whole_mib(wanted))
        return request.task_memory(self.memory - store), store


class HostMemory:
    """Sizes the nodes beside an executor or, without a `grant`, the head."""

    def __init__(self, budget: Budget, grant: Grant | None = None) -> None:
        each = f"Ray may use {format_size(budget.memory)} per executor: {budget.arithmetic}."
        self.arithmetic = [each] if grant else []
        self.advice = (
            f"Ray was planned to use {format_size(budget.memory)} there ({budget.arithmetic}). "
            f"Have tasks use less, or {budget.setting}."
        )
        self._budget = budget
        self._grant = grant
        self._warnings: list[str] = []
        self._most_beside_an_executor = 0

    def size(self, request: MemoryRequest) -> tuple[int, int, bool]:
        """Returns task memory, object store size, and whether the store is on disk."""
        budget = self._budget.share(request.share)
        memory, store = budget.split(request)
        self._check_memory(request, budget, store)
        if self._grant:
            self._check_usefulness(request, budget, memory, store)
            beside = round((memory + store) / request.share)
            self._most_beside_an_executor = max(self._most_beside_an_executor, beside)
        its_part = self._budget.shared_memory * request.share
        return memory, store, goes_to_disk(request, store, its_part, float("inf"))

    def findings(self) -> list[Finding]:
        grant, rays = self._grant, self._most_beside_an_executor
        overlap = grant and _overlap_with_heap(grant, self._budget, rays)
        return [Finding(it) for it in (*self._warnings, overlap) if it]

    def _check_memory(self, request: MemoryRequest, budget: Budget, store: int) -> None:
        who, given = request.who, request.given
        if budget.hard_limit is not None and given > budget.hard_limit:
            raise ConfigError(
                f"{who} asks for {format_size(given)} of memory and object store, but would be "
                f"killed above {format_size(budget.hard_limit)}. Ask for less, or {budget.setting}."
            )
        if given > budget.memory and not budget.usable:  # an overlap has its own warning
            self._warnings.append(
                f"{who} asks for {format_size(given)} of memory and object store; its share is "
                f"{format_size(budget.memory)}. Under load its host may run out: ask for less, "
                f"or {budget.setting}."
            )
        if store > budget.shared_memory:
            self._warnings.append(
                f"{who} has a {format_size(store)} object store but "
                f"{format_size(budget.shared_memory)} of /dev/shm, so Ray may keep it on disk, "
                "which is slow. Enlarge /dev/shm."
            )

    def _check_usefulness(
        self, request: MemoryRequest, budget: Budget, memory: int, store: int
    ) -> None:
        by_default, _ = budget.split(replace(request, memory=None, store=None))
        if not request.memory and max(memory, by_default) < USEFUL_MEMORY:
            fix = f"Use fewer and wider workers, or {budget.setting}"
            self._warnings.append(too_little_memory(request, memory, fix))
        elif warning := small_size_warning(request, memory, store):
            self._warnings.append(warning)


def executor_budget(grant: Grant) -> Budget:
    host, jvm = grant.host, grant.heap + grant.off_heap
    total, sharing = host.cgroup_limit or host.memory, grant.executors_per_host
    source = "cgroup limit" if host.cgroup_limit else "on the host"
    usable, shared = _usable(total, sharing), _usable(host.shared_memory, sharing)
    whole = f"{USABLE:.0%} of {format_size(total)} {source} / {counted(sharing, 'executor')}"
    if usable - jvm >= usable // 2:
        arithmetic = f"{whole} - {format_size(jvm)} for the JVM"
        lower = f"lower {_heap_setting(grant)}"
        return Budget(usable - jvm, shared, host.cgroup_limit, arithmetic, lower)
    return Budget(
        int(usable * _SHARE_BESIDE_A_LARGE_HEAP),
        shared,
        host.cgroup_limit,
        f"{_SHARE_BESIDE_A_LARGE_HEAP:.0%} of {whole}, since the JVM seldom fills its "
        f"{format_size(jvm)}",
        "use hosts with more memory",
        usable,
    )


def _overlap_with_heap(grant: Grant, budget: Budget, rays: int) -> str | None:
    """A warning if Ray's workers, with `rays` bytes, and a full JVM do not both fit the budget."""
    jvm = grant.heap + grant.off_heap
    if not budget.usable or rays + jvm <= budget.usable:
        return None
    # With no more than half, the JVM leaves Ray a budget that needs no warning.
    heap = min(budget.usable - rays, budget.usable // 2) - grant.off_heap
    if heap >= _SMALLEST_HEAP:
        size = f"{heap // GIB}g" if heap >= 4 * GIB else f"{heap // MIB}m"
        fix = f"set {_heap_setting(grant)}={size}"
    else:
        less = "lower spark.memory.offHeap.size" if grant.off_heap else "give Ray less"
        fix = f"{less}, or {budget.setting}"
    return (
        f"Ray's workers get {format_size(rays)} beside each executor, whose JVM may grow to "
        f"{format_size(jvm)}, and there is {format_size(budget.usable)} for both. If both fill "
        f"theirs, tasks or the executor are killed for memory. To make it safe, {fix}."
    )


def _heap_setting(grant: Grant) -> str:
    return f"spark.{'driver' if grant.manager == 'local' else 'executor'}.memory"


def driver_budget(host: Host) -> Budget:
    total = host.cgroup_limit or host.memory
    return Budget(
        _usable(total, 1),
        _usable(host.shared_memory, 1),
        host.cgroup_limit,
        f"{USABLE:.0%} of {format_size(total)}",
        "give the driver more memory",
    )


def _usable(total: int, sharing: int) -> int:
    return int(total * USABLE / sharing)
