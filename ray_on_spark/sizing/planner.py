"""Fits the user's settings to what Spark has granted: each node's shape, and how many there are."""

from __future__ import annotations

import math
from dataclasses import replace

from ray_on_spark_server.nodes import Claim, TaskShape

from ..config.model import ClusterConfig, WorkerGroup
from ..config.units import GIB, counted, format_size
from ..errors import ConfigError
from . import recovery_mode
from .container import Host, driver_container
from .container_memory import ContainerMemory
from .findings import warnings_from
from .grant import Grant
from .host_memory import HostMemory, driver_budget, executor_budget
from .memory_request import MemoryRequest, slow_store_on_macos
from .plan import ClusterPlan, GroupPlan, NodeShape

# A group's maximum if Spark sets none. Otherwise one Ray job could queue thousands of Spark jobs.
DEFAULT_MAXIMUM = 100


DEFAULT_IDLE_TIMEOUT = 60.0
NO_RESERVE_OVER_CONNECT = (
    "reserve_for_spark cannot work over Spark Connect with a remote server, which does not show "
    "its slots. Lower max_workers instead."
)
_RAYS_ADDRESS_SPACE = 32 * GIB  # mapped by each Ray process, most of it never used
_Memory = HostMemory | ContainerMemory


def make_plan(config: ClusterConfig, grant: Grant, driver: Host, is_global: bool) -> ClusterPlan:
    """Raises `ConfigError` if the settings cannot work on this application."""
    return _Planner(config, grant, driver).plan(is_global)


class _Planner:
    def __init__(self, config: ClusterConfig, grant: Grant, driver: Host) -> None:
        self._config = config
        self._grant = grant
        self._driver = driver
        is_connect = grant.executors is None  # the head then runs beside the client
        self._drivers_container = None if is_connect else driver_container(grant.conf, driver)
        self._workers_memory: _Memory = (
            ContainerMemory(
                grant.container,
                grant.host,
                cores=grant.cores,
                containers_on_host=grant.executors_per_host,
            )
            if grant.container
            else HostMemory(executor_budget(grant), grant)
        )
        self._heads_memory: _Memory = (
            ContainerMemory(self._drivers_container, driver, has_dashboard=config.dashboard)
            if self._drivers_container
            else HostMemory(driver_budget(driver))
        )
        self._arithmetic: list[str] = []
        self._warnings: list[str] = []

    def plan(self, is_global: bool) -> ClusterPlan:
        config, grant = self._config, self._grant
        if grant.idle_kill:
            timeout, kill = grant.idle_kill
            raise ConfigError(
                f"With {kill}=true, Spark kills a Python task that is quiet for {timeout}, as the "
                f"task of every Ray worker is. Set {kill}=false."
            )
        executors = (
            "Each executor" if grant.executors is None else counted(grant.executors, "executor")
        )
        spark = (
            f"Spark ({grant.manager}{', dynamic allocation' if grant.dynamic else ''}): "
            f"{executors} of {counted(grant.cores, 'core')} and {counted(grant.gpus, 'GPU')}; "
            f"a task takes {counted(float(grant.task_cpus), 'core')}."
        )
        groups = {name: self._group(name, it) for name, it in config.worker_groups().items()}
        cap = config.max_workers if config.groups else None
        least = sum(group.min_workers for group in groups.values())
        if cap is not None and least > cap:
            raise ConfigError(
                f"The groups' minimums add up to {least}, above max_workers={cap}. "
                "Lower them, or raise max_workers."
            )
        slots, too_many = slots_left_for_spark(config, grant, groups)
        head = self._head(is_global)
        workers, heads = self._workers_memory, self._heads_memory
        narrowed = recovery_mode.findings(grant, groups.values())
        warnings = warnings_from([*workers.findings(), *heads.findings(), *narrowed]) + too_many
        settings = recovery_mode.settings_against(grant, groups.values())
        slots += (f"While the cluster runs, {key} is {it}." for key, it in settings.items())
        return ClusterPlan(
            head=head,
            groups=groups,
            max_workers=cap,
            max_slots=(grant.max_executors or 1 << 20) * (grant.cores // grant.task_cpus)
            if grant.grows
            else None,
            arithmetic=(spark, *workers.arithmetic, *self._arithmetic, *heads.arithmetic, *slots),
            warnings=tuple(dict.fromkeys(warnings + self._warnings)),
            executor_idle_timeout=grant.executor_idle_timeout,
            executors_container=grant.container,
            drivers_container=self._drivers_container,
            spark_settings=settings,
            worker_advice=workers.advice,
            head_advice=heads.advice,
            task_cpus=float(grant.task_cpus),
            tasks_take_gpus=bool(grant.task_gpus),
        )

    def _head(self, is_global: bool) -> NodeShape:
        config, driver = self._config, self._driver
        cpus, gpus = config.head_cpus, config.head_gpus
        if cpus is None:
            cpus = self._drivers_cores() if is_global else 0
        if gpus is None:
            gpus = driver.gpus if is_global else 0
        memory, store, on_disk = self._size(
            MemoryRequest(
                "The head", cpus, gpus, config.head_memory, config.head_object_store_memory
            ),
            self._heads_memory,
            driver,
        )
        return NodeShape(
            cpus, gpus, memory, store, config.head_resources, config.head_labels, on_disk
        )

    def _size(self, request: MemoryRequest, memory: _Memory, host: Host) -> tuple[int, int, bool]:
        request = replace(request, is_on_macos=host.system == "darwin")
        if warning := slow_store_on_macos(request):
            self._warnings.append(warning)
        return memory.size(request)

    def _drivers_cores(self) -> int:
        """A container sees all of its host's cores, so there Spark's setting is used."""
        if self._drivers_container and self._drivers_container.is_sparks:
            return int(self._grant.conf.get("spark.driver.cores", 1))
        return self._driver.cores

    def _group(self, name: str, group: WorkerGroup) -> GroupPlan:
        grant, who = self._grant, f"A worker of group {name!r}"
        cpus, gpus = self._cpus_and_gpus(group)
        self._check_fit(who, cpus, gpus)
        if grant.manager == "custom":
            self._check_one_task_holds(who, cpus, gpus)
        slots = math.ceil(cpus / grant.task_cpus)
        if not grant.takes_profiles:
            # Without resource profiles, a wide worker holds its slots with one task for each.
            tasks, task_shape = slots, None
            per_executor = grant.slots_per_executor // slots
        else:
            slots = min(slots, grant.cores // grant.task_cpus)  # Spark cannot use what is left
            is_default = (cpus, gpus) == (grant.task_cpus, grant.task_gpus)
            tasks, task_shape = 1, None if is_default else TaskShape(cpus, gpus)
            per_executor = min(grant.cores // cpus, grant.gpus // gpus if gpus else grant.cores)
        share = cpus / grant.cores if self._config.groups else 1 / per_executor
        memory, store, on_disk = self._size(
            MemoryRequest(who, cpus, gpus, group.memory, group.object_store_memory, share),
            self._workers_memory,
            grant.host,
        )
        self._check_address_space(store)
        self._arithmetic.append(
            f"{name}: {per_executor} per executor, each with {format_size(memory + store)} and "
            f"{counted(slots, 'task slot')}"
            f"{', through a resource profile' if task_shape else ''}."
        )
        low, high = worker_bounds(self._config, grant, group, per_executor, slots)
        cores = cpus if grant.takes_profiles else float(slots * grant.task_cpus)
        ceiling = None if grant.may_outgrow_maximum else grant.max_executors
        return GroupPlan(
            NodeShape(cpus, gpus, memory, store, group.resources, group.labels, on_disk),
            low,
            high,
            DEFAULT_IDLE_TIMEOUT if group.idle_timeout is None else group.idle_timeout,
            slots,
            tasks,
            task_shape,
            ceiling and workers_that_fit(self._config, grant, ceiling, per_executor, slots),
            footprint=(share, cores / grant.cores, gpus / grant.gpus if gpus and grant.gpus else 0),
            # A later task may be given other GPUs, unless the worker has all of its executor's.
            outlives_task=gpus in (0, grant.gpus),
            narrow_claim=self._narrow_claim(cpus, gpus) if task_shape else None,
            has_own_executors=bool(task_shape and grant.dynamic),
        )

    def _narrow_claim(self, cpus: int, gpus: int) -> Claim | None:
        """A wide worker's slots, as tasks of a shape that Spark's own tasks can run beside."""
        grant = self._grant
        if grant.dynamic:
            return None
        if gpus and grant.task_gpus:
            return Claim(grant.slots_per_executor)
        if grant.task_cpus.numerator == 1 and not grant.task_gpus:  # they add up to whole cores
            return Claim(cpus // grant.task_cpus)
        return Claim(cpus, TaskShape(1, 0))

    def _cpus_and_gpus(self, group: WorkerGroup) -> tuple[int, int]:
        grant = self._grant
        if group.cpus:
            return group.cpus, group.gpus or 0
        # Under dynamic allocation, only a task of the default shape can use the executors there.
        is_narrow = grant.dynamic or recovery_mode.is_in_force(grant)
        if not grant.takes_profiles or grant.executors is None or is_narrow:
            cpus = max(1, int(grant.task_cpus))
            return cpus, int(grant.task_gpus) if group.gpus is None else group.gpus
        if group.gpus and grant.gpus:
            return max(1, min(grant.cores, grant.cores * group.gpus // grant.gpus)), group.gpus
        return grant.cores, grant.gpus if group.gpus is None else group.gpus

    def _check_fit(self, who: str, cpus: int, gpus: int) -> None:
        grant, local = self._grant, self._grant.manager == "local"
        cores = int(grant.slots_per_executor * grant.task_cpus) if local else grant.cores
        if cpus > cores:
            fix = f"use the master local[{cpus}]" if local else f"set spark.executor.cores={cpus}"
            raise ConfigError(
                f"{who} needs {cpus} CPUs, but an executor has {cores}. "
                f"Ask for {cores} or fewer, or {fix}."
            )
        if local and gpus > grant.task_gpus:
            raise ConfigError(
                f"{who} needs {counted(gpus, 'GPU')}, but in local mode it gets only those of one "
                f"task, {grant.task_gpus:g}. Set spark.task.resource.gpu.amount={gpus}."
            )
        if not local and gpus > grant.gpus:
            raise ConfigError(
                f"{who} needs {counted(gpus, 'GPU')}, but Spark gives an executor {grant.gpus}. "
                f"Ask for fewer, or set spark.executor.resource.gpu.amount={gpus} and "
                "spark.executor.resource.gpu.discoveryScript."
            )

    def _check_one_task_holds(self, who: str, cpus: int, gpus: int) -> None:
        """Without a profile, Spark could put the tasks of a wide worker on different hosts."""
        grant = self._grant
        fixes = []
        if cpus > grant.task_cpus:
            fixes.append(f"spark.task.cpus={cpus}")
        if gpus > grant.task_gpus:
            fixes.append(f"spark.task.resource.gpu.amount={gpus}")
        if fixes:
            raise ConfigError(
                f"{who} needs more than one Spark task has. That takes a resource profile, which "
                f"Spark refuses under the master {grant.conf['spark.master']}. Use workers of one "
                f"task's size, or set {' and '.join(fixes)}."
            )

    def _check_address_space(self, store: int) -> None:
        limit = self._grant.host.address_space_limit
        if limit is not None and limit < store + _RAYS_ADDRESS_SPACE:
            raise ConfigError(
                f"Spark's tasks may map only {format_size(limit)} of address space, the effect of "
                "spark.executor.pyspark.memory (or ulimit -v). Ray inherits that limit and maps "
                "far more than it uses, so it would crash. Unset spark.executor.pyspark.memory "
                "and add the same amount to spark.executor.memoryOverhead."
            )


def worker_bounds(
    config: ClusterConfig, grant: Grant, group: WorkerGroup, per_executor: int, slots: int
) -> tuple[int, int]:
    """A group's minimum and maximum, with defaults for those that the user did not give."""
    low, high = group.min_workers, group.max_workers
    if high is not None:
        return high if low is None else low, high
    if grant.executors is None:
        raise ConfigError(
            "A remote Spark Connect server does not show how many slots it has. Pass max_workers=."
        )
    now = workers_that_fit(config, grant, grant.executors, per_executor, slots)
    if grant.max_executors is None:
        high = max(low or 0, now, DEFAULT_MAXIMUM)
    else:
        high = max(
            low or 0, workers_that_fit(config, grant, grant.max_executors, per_executor, slots)
        )
    if low is None:
        low = 0 if len(config.groups) > 1 else min(high, now)
    return low, high


def workers_that_fit(
    config: ClusterConfig, grant: Grant, executors: int, per_executor: int, slots: int
) -> int:
    free = executors * (grant.cores // grant.task_cpus) - config.reserve_for_spark
    return max(0, min(executors * per_executor, free // slots))


def reserve_leaves_nothing(reserved: int, total: int) -> str:
    return f"reserve_for_spark={reserved} leaves Ray none of Spark's {total} slots. Lower it."


def slots_left_for_spark(
    config: ClusterConfig, grant: Grant, groups: dict[str, GroupPlan]
) -> tuple[list[str], list[str]]:
    """Returns the plan's lines on how Spark's slots are divided, and any warning about that."""
    reserved = config.reserve_for_spark
    if grant.executors is None:
        if reserved:
            raise ConfigError(NO_RESERVE_OVER_CONNECT)
        return [], []
    if grant.max_executors is None:
        return [
            "Spark adds executors as Ray and its own jobs need them. It sets no bound, so a group "
            f"without max_workers grows to {DEFAULT_MAXIMUM}."
        ], []
    total = grant.max_executors * (grant.cores // grant.task_cpus)
    if reserved and reserved >= total:
        raise ConfigError(reserve_leaves_nothing(reserved, total))
    least = sum(group.min_workers * group.slots for group in groups.values())
    most = sum(group.max_workers * group.slots for group in groups.values())
    arithmetic = (
        f"Of {counted(total, 'slot')}, Spark keeps {max(reserved, total - least)} at Ray's "
        f"minimum and {max(reserved, total - most)} at its maximum"
        f"{'; workers lend theirs when it waits' if config.lend_to_spark else ''}."
    )
    too_many = (
        f"The minimum workers need {least} slots, and Spark has {total - reserved} for "
        "Ray now. Lower min_workers, or give Spark more executors."
    )
    return [arithmetic], [too_many] if least > total - reserved else []
