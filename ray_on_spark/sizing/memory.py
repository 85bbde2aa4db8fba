"""How much memory Ray may use beside an executor, and how a node's share is split."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..config import SMALLEST_OBJECT_STORE
from ..units import GIB, MIB, counted, format_size
from .grant import Grant, Host

USABLE = 0.8  # the rest is for the OS, Ray's own processes and Spark's Python workers
_OBJECT_STORE_SHARE = 0.3  # Ray's own default
_LEAST_TASK_MEMORY = 64 * MIB
# A heap is a ceiling, and seldom full. Where it leaves Ray under half, Ray takes this much anyway.
_SHARE_BESIDE_A_LARGE_HEAP = 0.55
_SMALLEST_HEAP = 512 * MIB


@dataclass(frozen=True)
class Budget:
    memory: int  # what Ray is given by default
    shared_memory: int
    hard_limit: int | None  # above this the kernel or the cluster manager kills the executor
    arithmetic: str
    setting: str  # how to get more
    usable: int = 0  # with the JVM's part, where Ray counts on some of that; else 0

    def share(self, fraction: float) -> Budget:
        memory, shared = int(self.memory * fraction), int(self.shared_memory * fraction)
        usable = int(self.usable * fraction)
        return replace(self, memory=memory, shared_memory=shared, usable=usable)

    def split(self, memory: int | None, object_store: int | None) -> tuple[int, int]:
        """Task memory and object store. What the user gave stands."""
        if object_store is None:
            wanted = min(self.memory * _OBJECT_STORE_SHARE, self.shared_memory)
            if memory is not None:
                wanted = min(wanted, max(self.memory, self.usable) - memory)
            object_store = max(SMALLEST_OBJECT_STORE, _whole_mib(wanted))
        if memory is None:
            memory = max(_LEAST_TASK_MEMORY, _whole_mib(self.memory - object_store))
        return memory, object_store


def executor_budget(grant: Grant) -> Budget:
    host, jvm = grant.host, grant.heap + grant.off_heap
    if grant.in_container:
        room = grant.overhead + grant.pyspark_memory
        return Budget(
            int(room * USABLE),
            # A pod has /dev/shm to itself; YARN's containers share the host's.
            _usable(
                host.shared_memory, 1 if grant.manager == "kubernetes" else grant.executors_per_host
            ),
            room,
            f"{USABLE:.0%} of the {format_size(room)} that the container has beside the JVM's heap",
            "raise spark.executor.memoryOverhead",
        )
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


def overlap_with_heap(grant: Grant, budget: Budget, rays: int) -> str | None:
    """The warning for workers that take `rays` of each executor's `budget`, if the JVM may too."""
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


def _whole_mib(size: float) -> int:
    return int(size // MIB) * MIB
