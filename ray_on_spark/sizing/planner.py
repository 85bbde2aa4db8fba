"""Fits the user's settings to Spark's grant."""

from __future__ import annotations

import math

from ray_on_spark_server.nodes import Claim, TaskShape

from ..config import SMALLEST_OBJECT_STORE, ClusterConfig, WorkerGroup
from ..errors import ConfigError
from ..units import GIB, counted, format_size
from .grant import Grant, Host
from .memory import Budget, driver_budget, executor_budget, overlap_with_heap
from .plan import ClusterPlan, GroupPlan, NodeShape

DEFAULT_IDLE_TIMEOUT = 60.0
_IDLE_HEAD_MEMORY = GIB  # for a head that runs no tasks, and for its object store
_USEFUL_MEMORY = GIB // 2  # about what a raylet, its agents and one Python worker take
_RAYS_ADDRESS_SPACE = 32 * GIB  # mapped by each Ray process, most of it never used


def make_plan(config: ClusterConfig, grant: Grant, driver: Host, is_global: bool) -> ClusterPlan:
    return _Planner(config, grant).plan(driver, is_global)


class _Planner:
    def __init__(self, config: ClusterConfig, grant: Grant) -> None:
        self._config = config
        self._grant = grant
        self._budget = executor_budget(grant)
        self._arithmetic: list[str] = []
        self._warnings: list[str] = []
        self._most_beside_an_executor = 0

    def plan(self, driver: Host, is_global: bool) -> ClusterPlan:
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
        self._arithmetic += [
            f"Spark ({grant.manager}{', dynamic allocation' if grant.dynamic else ''}): "
            f"{executors} of {counted(grant.cores, 'core')} and {counted(grant.gpus, 'GPU')}; "
            f"a task takes {counted(grant.task_cpus, 'core')}.",
            f"Ray may use {format_size(self._budget.memory)} per executor: "
            f"{self._budget.arithmetic}.",
        ]
        groups = {name: self._group(name, it) for name, it in config.worker_groups().items()}
        cap = config.max_workers if config.groups else None
        least = sum(group.min_workers for group in groups.values())
        if cap is not None and least > cap:
            raise ConfigError(
                f"The groups' minimums add up to {least}, above max_workers={cap}. "
                "Lower them, or raise max_workers."
            )
        if overlap := overlap_with_heap(grant, self._budget, self._most_beside_an_executor):
            self._warnings.append(overlap)
        self._leave_for_spark(groups)
        return ClusterPlan(
            head=self._head(driver, is_global),
            groups=groups,
            max_workers=cap,
            max_slots=(grant.max_executors or 1 << 20) * (grant.cores // grant.task_cpus)
            if grant.dynamic
            else None,
            arithmetic=tuple(self._arithmetic),
            warnings=tuple(dict.fromkeys(self._warnings)),
            executor_idle_timeout=grant.executor_idle_timeout,
        )

    def _head(self, driver: Host, is_global: bool) -> NodeShape:
        config = self._config
        cpus, gpus = config.head_cpus, config.head_gpus
        if cpus is None:
            cpus = driver.cores if is_global else 0
        if gpus is None:
            gpus = driver.gpus if is_global else 0
        budget = driver_budget(driver)
        memory, store = budget.split(config.head_memory, config.head_object_store_memory)
        if not cpus and not gpus:
            memory = config.head_memory or min(memory, _IDLE_HEAD_MEMORY)
            store = config.head_object_store_memory or min(store, _IDLE_HEAD_MEMORY)
        given = (config.head_memory or 0) + (config.head_object_store_memory or 0)
        self._check_memory("The head", budget, given, store)
        return NodeShape(cpus, gpus, memory, store, config.head_resources, config.head_labels)

    def _group(self, name: str, group: WorkerGroup) -> GroupPlan:
        grant, who = self._grant, f"A worker of group {name!r}"
        cpus, gpus = self._cpus_and_gpus(group)
        self._check_fit(who, cpus, gpus)
        slots = math.ceil(cpus / grant.task_cpus)
        if grant.manager == "local":
            # No profiles here, so further tasks stand in the slots that a wide worker uses.
            tasks, task_shape = slots, None
            per_executor = grant.slots_per_executor // slots
        else:
            is_default = (cpus, gpus) == (grant.task_cpus, grant.task_gpus)
            tasks, task_shape = 1, None if is_default else TaskShape(cpus, gpus)
            per_executor = min(grant.cores // cpus, grant.gpus // gpus if gpus else grant.cores)
        share = cpus / grant.cores if self._config.groups else 1 / per_executor
        budget = self._budget.share(share)
        memory, store = budget.split(group.memory, group.object_store_memory)
        self._check_memory(
            who, budget, (group.memory or 0) + (group.object_store_memory or 0), store
        )
        self._check_address_space(store)
        self._check_usefulness(who, group, budget, per_executor)
        beside = round((memory + store) / share)
        self._most_beside_an_executor = max(self._most_beside_an_executor, beside)
        self._arithmetic.append(
            f"{name}: {per_executor} per executor, each with {format_size(budget.memory)} and "
            f"{counted(slots, 'task slot')}"
            f"{', through a resource profile' if task_shape else ''}."
        )
        low, high = self._bounds(group, per_executor, slots)
        cores = slots * grant.task_cpus if grant.manager == "local" else cpus
        ceiling = None if grant.may_outgrow_maximum else grant.max_executors
        return GroupPlan(
            NodeShape(cpus, gpus, memory, store, group.resources, group.labels),
            low,
            high,
            DEFAULT_IDLE_TIMEOUT if group.idle_timeout is None else group.idle_timeout,
            slots,
            tasks,
            task_shape,
            ceiling and self._fitting(ceiling, per_executor, slots),
            footprint=(share, cores / grant.cores, gpus / grant.gpus if gpus and grant.gpus else 0),
            # A later task may be given other GPUs, unless the worker has all of its executor's.
            outlives_task=grant.executors is not None and gpus in (0, grant.gpus),
            narrow_claim=self._narrow_claim(cpus, gpus) if task_shape else None,
            has_own_executors=bool(task_shape and grant.dynamic),
        )

    def _narrow_claim(self, cpus: int, gpus: int) -> Claim | None:
        grant = self._grant
        if grant.dynamic:
            return None
        if gpus and grant.task_gpus:
            return Claim(grant.slots_per_executor)
        is_default = (grant.task_cpus, grant.task_gpus) == (1, 0)
        return Claim(cpus, None if is_default else TaskShape(1, 0))

    def _cpus_and_gpus(self, group: WorkerGroup) -> tuple[int, int]:
        grant = self._grant
        if group.cpus:
            return group.cpus, group.gpus or 0
        # Under dynamic allocation, only a task of the default shape can use the executors there.
        if grant.manager == "local" or grant.executors is None or grant.dynamic:
            return grant.task_cpus, int(grant.task_gpus) if group.gpus is None else group.gpus
        if group.gpus and grant.gpus:
            return max(1, min(grant.cores, grant.cores * group.gpus // grant.gpus)), group.gpus
        return grant.cores, grant.gpus if group.gpus is None else group.gpus

    def _bounds(self, group: WorkerGroup, per_executor: int, slots: int) -> tuple[int, int]:
        grant, low, high = self._grant, group.min_workers, group.max_workers
        if high is not None:
            return high if low is None else low, high
        if grant.executors is None:
            raise ConfigError(
                "Spark Connect does not show how many slots Spark has. Pass max_workers=."
            )
        now = self._fitting(grant.executors, per_executor, slots)
        high = max(
            low or 0, self._fitting(grant.max_executors or grant.executors, per_executor, slots)
        )
        if low is None:
            low = 0 if len(self._config.groups) > 1 else min(high, now)
        return low, high

    def _fitting(self, executors: int, per_executor: int, slots: int) -> int:
        grant = self._grant
        free = executors * (grant.cores // grant.task_cpus) - self._config.reserve_for_spark
        return max(0, min(executors * per_executor, free // slots))

    def _check_fit(self, who: str, cpus: int, gpus: int) -> None:
        grant, local = self._grant, self._grant.manager == "local"
        cores = grant.slots_per_executor * grant.task_cpus if local else grant.cores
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

    def _check_memory(self, who: str, budget: Budget, given: int, store: int) -> None:
        if budget.hard_limit is not None and given > budget.hard_limit:
            raise ConfigError(
                f"{who} asks for {format_size(given)} of memory and object store, but would be "
                f"killed above {format_size(budget.hard_limit)}. Ask for less, or {budget.setting}."
            )
        if given > budget.memory and not budget.usable:  # that has a warning for all groups
            self._warnings.append(
                f"{who} asks for {format_size(given)} of memory and object store; its share is "
                f"{format_size(budget.memory)}. Under load its host may run out: ask for less, "
                f"or {budget.setting}."
            )
        if store > budget.shared_memory:
            self._warnings.append(
                f"{who} has a {format_size(store)} object store but "
                f"{format_size(budget.shared_memory)} of /dev/shm, so Ray may keep it on disk, "
                "which is slow. Enlarge /dev/shm (on Kubernetes, mount an emptyDir of medium "
                "Memory there)."
            )

    def _check_usefulness(
        self, who: str, group: WorkerGroup, budget: Budget, per_executor: int
    ) -> None:
        memory, store = budget.split(group.memory, group.object_store_memory)
        by_default = budget.split(None, None)
        if by_default[0] < _USEFUL_MEMORY and self._grant.in_container:
            self._warnings.append(
                f"{who} has only {format_size(budget.memory)} of its container, and Ray's own "
                "processes need about 512 MiB: the executor may be killed. Set "
                f"spark.executor.memoryOverhead to {2 * per_executor}g or more."
            )
        elif memory < _USEFUL_MEMORY:
            fix = f"Use fewer and wider workers, or {budget.setting}"
            if group.memory:
                fix = "Raise memory="
            elif by_default[0] >= _USEFUL_MEMORY:
                fix = "Lower object_store_memory="
            self._warnings.append(
                f"{who} has only {format_size(memory)} of memory for its tasks, and a Python "
                f"process that loads a few libraries takes more. {fix}."
            )
        elif not group.object_store_memory and store == SMALLEST_OBJECT_STORE < by_default[1]:
            self._warnings.append(
                f"{who} has only {format_size(store)} left for its object store, so most objects "
                "will go to disk. Lower memory=, or give object_store_memory=."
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

    def _leave_for_spark(self, groups: dict[str, GroupPlan]) -> None:
        grant, reserved = self._grant, self._config.reserve_for_spark
        if grant.executors is None:
            if reserved:
                raise ConfigError(
                    "reserve_for_spark cannot work over Spark Connect, which does not show "
                    "Spark's slots. Lower max_workers instead."
                )
            return
        if grant.max_executors is None:
            self._arithmetic.append("Spark adds executors as Ray and its own jobs need them.")
            return
        total = grant.max_executors * (grant.cores // grant.task_cpus)
        if reserved and reserved >= total:
            raise ConfigError(
                f"reserve_for_spark={reserved} leaves Ray none of Spark's {total} slots. Lower it."
            )
        least = sum(group.min_workers * group.slots for group in groups.values())
        most = sum(group.max_workers * group.slots for group in groups.values())
        self._arithmetic.append(
            f"Of {counted(total, 'slot')}, Spark keeps {max(reserved, total - least)} at Ray's "
            f"minimum and {max(reserved, total - most)} at its maximum"
            f"{'; workers lend theirs when it waits' if self._config.lend_to_spark else ''}."
        )
        if least > total - reserved:
            self._warnings.append(
                f"The minimum workers need {least} slots, and Spark has {total - reserved} for "
                "Ray now. Lower min_workers, or give Spark more executors."
            )
