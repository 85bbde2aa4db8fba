"""Decides when a held node gets its Spark job, and helps Spark to find an executor for it."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterator

from ray_on_spark_server.nodes import ExecutorName, Node, State, TaskShape
from ray_on_spark_server.registry.bounds import Footprint, fit_on_one_executor

from ..actions import Action, AskAboutExecutors, Hold, KeepBacklog, ReleaseUnusedExecutors, Submit
from ..state import ClusterState
from .claims import claim_for, gathering_claim
from .needs import is_pausing, needed_workers
from .shares import Shares

_SLOT_IS_LENT = "its slot is lent to Spark"
_ROUNDING = 1e-6


def submit_held_nodes(cluster: ClusterState) -> Iterator[Action]:
    """Submits each held node's job, or records why the node must wait."""
    if not (held := cluster.nodes(State.HELD)):
        return
    groups, shares = cluster.settings.plan.groups, Shares.of(cluster)
    placed = [
        it
        for it in cluster.nodes()
        if it.state is not State.HELD and not cluster.is_decommissioning(it)
    ]
    slots_placed = sum(groups[it.group].slots for it in placed)
    idle = shares.idle_holders(needed_workers(cluster))
    taken = shares.taken(with_queued=True, but=idle) + shares.used_without_slots()
    chooser = ExecutorChooser(cluster, placed)
    if any(chooser.must_choose_for(it) for it in held):
        yield AskAboutExecutors()
    for node in held:
        why, executor = _why_held(cluster, node, slots_placed), None
        if not why and not shares.may_take(node, taken):
            why = _SLOT_IS_LENT
        if not why and chooser.must_choose_for(node):
            executor = chooser.choose_for(node)
            why = "" if executor else chooser.why_not()
        if why and why != node.held_because:
            yield Hold(node, why)
        if not (why or node.has_job or is_pausing(cluster, node)):
            slots_placed += groups[node.group].slots
            taken += shares.size(node)
            yield Submit(node, claim_for(cluster, node, executor))


def _why_held(cluster: ClusterState, node: Node, slots_placed: int) -> str:
    plan, reserved = cluster.settings.plan, cluster.settings.reserve_for_spark
    load, group = cluster.ray_load, plan.groups[node.group]
    if cluster.has_lent(node.group) and not (load and load.most_nodes_for_demand(group.shape)):
        return _SLOT_IS_LENT
    if cluster.now < cluster.registry.backoff_until[node.group]:
        return "backing off after failures"
    # A worker that needs several tasks, as in local mode, would otherwise get only some of its
    # slots, and keep them unused.
    if cluster.spark.shows_load and (reserved or any(it.tasks > 1 for it in plan.groups.values())):
        if cluster.spark.load.value is None:
            return "Spark has not said how many slots it has"
        limit = max(0, cluster.most_slots() - reserved)
        if slots_placed + group.slots > limit:
            return f"Ray may take {limit} of Spark's slots and has {slots_placed}"
    return ""


class ExecutorChooser:
    """Finds an executor that has room for another worker. Parked workers take up room too."""

    def __init__(self, cluster: ClusterState, placed: list[Node]) -> None:
        self._cluster = cluster
        self._groups = cluster.settings.plan.groups
        self._slots_hide_workers = cluster.slots_hide_workers
        self._taken: dict[str, list[Footprint]] = defaultdict(list)  # by executor id
        self._untried: dict[str, deque[ExecutorName]] = {}  # by group
        for node in placed:
            if executor := node.executor or node.job.claim.executor:
                self._taken[executor[1]].append(self._groups[node.group].footprint)

    def must_choose_for(self, node: Node) -> bool:
        """Spark's own choice could be a parked worker's slot, or spread a wide worker's tasks."""
        if self._groups[node.group].has_own_executors or not self._cluster.can_choose_executors:
            return False
        return self._slots_hide_workers or gathering_claim(self._cluster, node) is not None

    def choose_for(self, node: Node) -> ExecutorName | None:
        footprint = self._groups[node.group].footprint
        if node.group not in self._untried:
            executors = self._cluster.spark.executors or ()
            self._untried[node.group] = deque(
                it for it in executors if not self._cluster.is_executor_decommissioning(it)
            )
            # After a withdrawn request, start with another executor than the last time.
            self._untried[node.group].rotate(-node.epoch)
        untried = self._untried[node.group]
        while untried:
            taken = self._taken[untried[0][1]]
            if fit_on_one_executor([footprint, *taken]):
                taken.append(footprint)
                return untried[0]
            untried.popleft()
        return None

    def why_not(self) -> str:
        if self._cluster.spark.executors is None:
            return "Spark has not said which executors it has"
        return "every executor has as many workers, parked or not, as it has room for"


def make_room_for_own_executors(cluster: ClusterState) -> Iterator[Action]:
    """Releases idle default executors, for workers whose resource profile needs other executors.

    Dynamic allocation would keep them for a minute, and the cluster may have no room for both.
    """
    plan, spark = cluster.settings.plan, cluster.spark_load
    if spark is None or spark.busy:
        return
    if any(
        plan.groups[node.group].has_own_executors
        and cluster.seconds_since(node.state_since) > cluster.timings.release_executors_after
        for node in cluster.nodes(State.QUEUED)
    ):
        in_use = frozenset(it.executor[1] for it in cluster.nodes() if it.executor)
        yield ReleaseUnusedExecutors(but=in_use)


def ask_for_executors(cluster: ClusterState) -> Iterator[Action]:
    """Makes up for an `executorAllocationRatio` below 1, for Ray's workers alone.

    Spark then asks for executors for only that fraction of its tasks, and expects the others to
    run when those have ended. A worker's task never ends. So empty tasks are queued behind the
    workers' tasks, until the fraction covers them all.
    """
    if (ratio := cluster.settings.allocation_ratio) >= 1:
        return
    by_shape: dict[TaskShape | None, list[Node]] = defaultdict(list)
    for node in cluster.nodes():
        if node.has_job and not node.job.cancelled:
            by_shape[node.job.claim.shape].append(node)
    for shape, nodes in by_shape.items():
        tasks = _tasks_that_need_executors(cluster, shape, nodes)
        # Spark rounds up, so it is enough that ratio * (tasks + empty) exceeds tasks - 1.
        if tasks and (empty := math.ceil((tasks - 1 + _ROUNDING) / ratio) - tasks):
            yield KeepBacklog(shape, empty)


def _tasks_that_need_executors(
    cluster: ClusterState, shape: TaskShape | None, nodes: list[Node]
) -> int:
    """How many must run at once on that kind of executor. 0 if more executors would not help."""
    # A task that was sent to a chosen executor waits for that one, and not for a new one.
    queued = [it for it in nodes if it.state is State.QUEUED and not it.job.claim.executor]
    if not any(cluster.now - it.state_since >= cluster.timings.backlog_after for it in queued):
        return 0
    plan, spark = cluster.settings.plan, cluster.spark_load
    tasks = sum(it.job.claim.tasks for it in nodes)
    if shape is None and spark and plan.max_slots:
        of_other_clusters = max(0, spark.worker_jobs - cluster.jobs_in_spark())
        if spark.total_slots >= min(
            plan.max_slots, tasks + of_other_clusters + spark.running_tasks
        ):
            return 0
        # If the user's tasks are queued too, they take each new slot. Counting them would then
        # ask for more and more executors.
        of_the_user = 0 if spark.waiting_tasks else spark.running_tasks
        return min(plan.max_slots, tasks + of_other_clusters + of_the_user)
    most = max(plan.groups[it.group].room or tasks for it in nodes)
    return min(tasks, most) if tasks - len(queued) < most else 0
