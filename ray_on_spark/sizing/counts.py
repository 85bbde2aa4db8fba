"""How many workers a group has, and what that leaves of Spark's slots."""

from __future__ import annotations

from ..config.model import ClusterConfig, WorkerGroup
from ..config.units import counted
from ..errors import ConfigError
from .grant import Grant
from .plan import GroupPlan

# Where Spark sets no bound. Without any, one large Ray job would queue thousands of Spark jobs.
DEFAULT_MAXIMUM = 100


def bounds(
    config: ClusterConfig, grant: Grant, group: WorkerGroup, per_executor: int, slots: int
) -> tuple[int, int]:
    low, high = group.min_workers, group.max_workers
    if high is not None:
        return high if low is None else low, high
    if grant.executors is None:
        raise ConfigError(
            "Spark Connect does not show how many slots Spark has. Pass max_workers=."
        )
    now = fitting(config, grant, grant.executors, per_executor, slots)
    if grant.max_executors is None:
        high = max(low or 0, now, DEFAULT_MAXIMUM)
    else:
        high = max(low or 0, fitting(config, grant, grant.max_executors, per_executor, slots))
    if low is None:
        low = 0 if len(config.groups) > 1 else min(high, now)
    return low, high


def fitting(
    config: ClusterConfig, grant: Grant, executors: int, per_executor: int, slots: int
) -> int:
    free = executors * (grant.cores // grant.task_cpus) - config.reserve_for_spark
    return max(0, min(executors * per_executor, free // slots))


def left_for_spark(
    config: ClusterConfig, grant: Grant, groups: dict[str, GroupPlan]
) -> tuple[list[str], list[str]]:
    """The plan's arithmetic, and its warnings."""
    reserved = config.reserve_for_spark
    if grant.executors is None:
        if reserved:
            raise ConfigError(
                "reserve_for_spark cannot work over Spark Connect, which does not show "
                "Spark's slots. Lower max_workers instead."
            )
        return [], []
    if grant.max_executors is None:
        return [
            "Spark adds executors as Ray and its own jobs need them. It sets no bound, so a group "
            f"without max_workers grows to {DEFAULT_MAXIMUM}."
        ], []
    total = grant.max_executors * (grant.cores // grant.task_cpus)
    if reserved and reserved >= total:
        raise ConfigError(
            f"reserve_for_spark={reserved} leaves Ray none of Spark's {total} slots. Lower it."
        )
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
