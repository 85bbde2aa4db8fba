"""The host that an executor or the driver runs on, and the container that limits its memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..config.units import MIB, format_size
from .spark_conf import WITH_CONTAINERS, is_on, jvm_memory, manager_of, size_in


@dataclass(frozen=True)
class Host:
    """What a host has, as `node.host.facts` reports it. Sizes are in bytes."""

    host: str
    cores: int
    memory: int
    shared_memory: int
    gpus: int = 0
    python: str = ""
    system: str = "linux"  # as `sys.platform` has it
    ray_version: str | None = None
    # What the user says an executor has, through RAY_ON_SPARK_WORKER_CPU_CORES and _GPU_NUM.
    told_cores: int | None = None
    told_gpus: int | None = None
    cgroup_limit: int | None = None
    address_space_limit: int | None = None
    yarn: dict[str, Any] | None = None  # fields of `Container`, from YARN's node manager


Role = Literal["executor", "driver"]


@dataclass(frozen=True)
class Container:
    """The YARN container or Kubernetes pod of an executor or the driver. Sizes are in bytes."""

    role: Role
    manager: str
    size: int
    jvm: int  # the JVM's heap and off-heap memory
    is_sparks: bool = True  # False if no Spark setting changes its size, as for a notebook's pod
    is_enforced: bool = True  # whether it is killed above its size
    sums_rss: bool = False  # YARN's way: a shared page counts once for each process that uses it
    virtual_ratio: float | None = None  # YARN may also limit address space, to this times the size
    jvm_mapped: int = 0  # the JVM's address space, or 0 if that was not measured

    @property
    def advice(self) -> str:
        """What to tell the user when a process in this container was killed for memory."""
        kind = "pod" if self.manager == "kubernetes" else "container"
        what = f"spark.{self.role}.memoryOverhead" if self.is_sparks else f"the {kind}'s memory"
        return (
            f"The {self.role}'s {kind} has a limit of {format_size(self.size)}, of which the JVM's "
            f"heap may take {format_size(self.jvm)}. Raise {what}, or have tasks use less."
        )


def executor_container(conf: Mapping[str, str], host: Host) -> Container | None:
    if manager_of(conf) not in WITH_CONTAINERS:
        return None
    return _container(conf, host, "executor")


def driver_container(conf: Mapping[str, str], host: Host) -> Container | None:
    """The driver's container, if it has one. The driver's JVM must run beside this process."""
    if (manager := manager_of(conf)) not in WITH_CONTAINERS:
        return None
    # A driver pod runs spark-submit once more, in client mode.
    in_pod = is_on(conf, "spark.kubernetes.submitInDriver")
    if in_pod or conf.get("spark.submit.deployMode") == "cluster":
        return _container(conf, host, "driver")
    jvm = jvm_memory(conf, "driver")
    if host.yarn:
        return Container("driver", "yarn", jvm=jvm, is_sparks=False, **host.yarn)
    if host.cgroup_limit and manager != "yarn":
        return Container("driver", manager, host.cgroup_limit, jvm, is_sparks=False)
    return None


def _container(conf: Mapping[str, str], host: Host, role: Role) -> Container:
    manager, jvm = manager_of(conf), jvm_memory(conf, role)
    if manager == "yarn" and host.yarn:
        return Container(role, manager, jvm=jvm, **host.yarn)
    asked = jvm + _overhead(conf, role) + size_in(conf, f"spark.{role}.pyspark.memory", 0)
    size = min(asked, host.cgroup_limit or asked)
    return Container(role, manager, size, jvm, sums_rss=manager == "yarn")


def _overhead(conf: Mapping[str, str], role: Role) -> int:
    # The second is an old name, which Spark still reads.
    for key in (f"spark.{role}.memoryOverhead", f"spark.yarn.{role}.memoryOverhead"):
        if key in conf:
            return size_in(conf, key, 0)
    # In cluster mode on Kubernetes, Spark writes its default for Python, 0.4, into the first of
    # these settings. Amazon EMR sets the second.
    platforms = {
        "kubernetes": "spark.kubernetes.memoryOverheadFactor",
        "yarn": f"spark.yarn.{role}.memoryOverheadFactor",
    }
    platforms_own = conf.get(platforms.get(manager_of(conf), ""))
    factor = conf.get(f"spark.{role}.memoryOverheadFactor") or platforms_own
    heap = size_in(conf, f"spark.{role}.memory", 1024 * MIB)
    least = size_in(conf, f"spark.{role}.minMemoryOverhead", 384 * MIB)
    return max(least, int(heap / MIB * float(factor or 0.1)) * MIB)
