"""What a Spark application has been granted, read from its settings and its executors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from ray_on_spark_server.spark.jobs import Executor

from ..config.units import GIB, parse_duration
from .container import Container, Host, executor_container
from .spark_conf import WITH_PROFILES, is_on, manager_of, off_heap, size_in


@dataclass(frozen=True)
class Growth:
    """A platform's own autoscaling: it adds machines while Spark has tasks waiting."""

    max_executors: int
    idle_timeout: float  # seconds after which it removes an executor that has no task


@dataclass(frozen=True)
class Grant:
    """The executors, cores, GPUs and memory that a Spark application has, or may grow to."""

    conf: Mapping[str, str] = field(repr=False)
    manager: str  # local, standalone, yarn, kubernetes or custom
    host: Host
    executors: int | None  # None where Spark does not show them
    max_executors: int | None  # None where there is no known bound
    may_outgrow_maximum: bool  # a standalone master gives an application each worker that joins
    executors_per_host: int
    cores: int  # of one executor, as are `gpus`, `heap`, `off_heap` and `container`
    gpus: int
    task_cpus: Fraction  # Spark 4.3 allows a fraction of a core
    task_gpus: float
    heap: int
    off_heap: int
    container: Container | None
    dynamic: bool  # whether dynamic allocation is on
    grows: bool  # by dynamic allocation, or by the platform
    idle_kill: tuple[str, str] | None = None  # the settings that make Spark kill a silent task
    executor_idle_timeout: float | None = None

    @property
    def takes_profiles(self) -> bool:
        return self.manager in WITH_PROFILES

    @property
    def slots_per_executor(self) -> int:
        by_cpu = self.cores // self.task_cpus
        if not self.task_gpus:
            return by_cpu
        if self.task_gpus < 1:
            return min(by_cpu, self.gpus * int(1 / self.task_gpus))
        return min(by_cpu, int(self.gpus // self.task_gpus))


def read_grant(
    conf: Mapping[str, str],
    executors: Sequence[Executor] | None,
    host: Host,
    growth: Growth | None = None,
) -> Grant:
    manager = manager_of(conf)
    local = manager == "local"
    dynamic = not local and is_on(conf, "spark.dynamicAllocation.enabled")
    cores = host.told_cores or _executor_cores(conf, executors, manager, host)
    heap = size_in(conf, "spark.driver.memory" if local else "spark.executor.memory", GIB)
    requested = _requested_executors(conf, cores, dynamic)
    count = None if executors is None else max(len(executors), requested)
    most, idle_timeout = count, None
    if dynamic:
        most = int(conf.get("spark.dynamicAllocation.maxExecutors") or 0) or None
        idle_timeout = _executor_idle_timeout(conf)
    elif growth:
        most, idle_timeout = max(count or 0, growth.max_executors), growth.idle_timeout
    grows = dynamic or growth is not None
    gpus = conf.get(f"spark.{'driver' if local else 'executor'}.resource.gpu.amount", "0")
    return Grant(
        conf=conf,
        manager=manager,
        host=host,
        executors=count,
        max_executors=most,
        may_outgrow_maximum=not (local or grows or requested or _is_capped(conf, count, cores)),
        executors_per_host=_executors_per_host(conf, executors),
        cores=cores,
        gpus=int(gpus) if host.told_gpus is None else host.told_gpus,
        task_cpus=Fraction(conf.get("spark.task.cpus", "1")),
        task_gpus=float(conf.get("spark.task.resource.gpu.amount", "0")),
        heap=heap,
        off_heap=off_heap(conf),
        container=executor_container(conf, host),
        dynamic=dynamic,
        grows=grows,
        idle_kill=_idle_kill(conf, over_connect=executors is None),
        executor_idle_timeout=idle_timeout,
    )


def _executor_idle_timeout(conf: Mapping[str, str]) -> float:
    return parse_duration(conf.get("spark.dynamicAllocation.executorIdleTimeout", "60s"))


def _idle_kill(conf: Mapping[str, str], over_connect: bool) -> tuple[str, str] | None:
    def in_force(name: str) -> str:
        for_sql = f"spark.sql.execution.pyspark.udf.{name}"
        return for_sql if over_connect and for_sql in conf else f"spark.python.worker.{name}"

    timeout, kill = in_force("idleTimeoutSeconds"), in_force("killOnIdleTimeout")
    return (
        (timeout, kill) if is_on(conf, kill) and re.search("[1-9]", conf.get(timeout, "")) else None
    )


def _executor_cores(
    conf: Mapping[str, str], executors: Sequence[Executor] | None, manager: str, host: Host
) -> int:
    if shown := [executor.cores for executor in executors or () if executor.cores]:
        return min(shown)
    if manager == "local":
        threads = re.search(r"\d+|\*", conf["spark.master"])
        return 1 if not threads else host.cores if threads[0] == "*" else int(threads[0])
    return int(conf.get("spark.executor.cores", host.cores if manager == "standalone" else 1))


def _requested_executors(conf: Mapping[str, str], cores: int, dynamic: bool) -> int:
    """Executors that Spark has asked for, some of which may still be starting."""
    if dynamic:
        return 0
    if workers := _local_cluster(conf):
        return min(workers[0] * workers[1], int(conf.get("spark.cores.max", 1 << 30))) // cores
    if manager_of(conf) in ("yarn", "kubernetes"):
        return int(conf.get("spark.executor.instances", 2))
    return int(conf.get("spark.executor.instances", 0)) if manager_of(conf) == "custom" else 0


def _is_capped(conf: Mapping[str, str], executors: int | None, cores: int) -> bool:
    return ((executors or 0) + 1) * cores > int(conf.get("spark.cores.max", 1 << 30))


def _executors_per_host(conf: Mapping[str, str], executors: Sequence[Executor] | None) -> int:
    seen = max(Counter(executor.host for executor in executors or ()).values(), default=1)
    workers = _local_cluster(conf)
    return max(seen, workers[0]) if workers else seen


def _local_cluster(conf: Mapping[str, str]) -> tuple[int, int] | None:
    match = re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", conf.get("spark.master", ""))
    return (int(match[1]), int(match[2])) if match else None
