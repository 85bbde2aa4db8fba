"""Makes up for an `executorAllocationRatio` below 1, for Ray's workers alone.

Spark then asks for executors for only that share of its tasks, and expects the rest to follow as
those end. A worker's task never ends. So empty tasks wait behind them, and are counted too.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from ray_on_spark_server.nodes import Node, State, TaskShape

from ..actions import Action, KeepBacklog
from ..state import Picture

_SECONDS_IN_THE_QUEUE = 1.0  # beside a free slot, a task is usually quicker
_ROUNDING = 1e-6


def ask_for_executors(picture: Picture) -> Iterator[Action]:
    if (ratio := picture.settings.allocation_ratio) >= 1:
        return
    by_shape: dict[TaskShape | None, list[Node]] = defaultdict(list)
    for node in picture.nodes():
        if node.has_job and not node.job_cancelled:
            by_shape[node.claim.shape].append(node)
    for shape, nodes in by_shape.items():
        tasks = _tasks_that_need_room(picture, shape, nodes)
        # The fewest whose share exceeds all but one of them, since Spark rounds up.
        if tasks and (empty := math.ceil((tasks - 1 + _ROUNDING) / ratio) - tasks):
            yield KeepBacklog(shape, empty)


def _tasks_that_need_room(picture: Picture, shape: TaskShape | None, nodes: list[Node]) -> int:
    """All that must run at once on that kind of executor. 0 if more of those would not help."""
    # One that was sent to an executor waits for that one.
    queued = [it for it in nodes if it.state is State.QUEUED and not it.claim.executor]
    if not any(picture.now - it.state_since >= _SECONDS_IN_THE_QUEUE for it in queued):
        return 0
    plan, spark = picture.settings.plan, picture.spark_load
    tasks = sum(it.claim.tasks for it in nodes)
    if shape is None and spark and plan.max_slots:
        others = max(0, spark.worker_jobs - picture.jobs_in_spark())
        # A queue of the user's would take each new slot, and so be given more and more.
        users = 0 if spark.waiting_tasks else spark.running_tasks
        if spark.total_slots >= min(plan.max_slots, tasks + others + spark.running_tasks):
            return 0
        return min(plan.max_slots, tasks + others + users)
    room = max(plan.groups[it.group].room or tasks for it in nodes)
    return min(tasks, room) if tasks - len(queued) < room else 0
