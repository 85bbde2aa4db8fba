"""Decides what a worker's Spark job asks for, and deals with claims that come to nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Cause, Claim, ExecutorName, Node, Slot, State

from ..actions import Action, CancelJob, Drain, KeepTimer, RecordEvent, Withdraw
from ..state import ClusterState, Timer

_CLAIMS_TO_TRY = 3


def claim_for(cluster: ClusterState, node: Node, executor: ExecutorName | None) -> Claim:
    group = cluster.settings.plan.groups[node.group]
    if not cluster.can_choose_executors:
        executor = None
    if executor and (narrow := gathering_claim(cluster, node)):
        return Claim(narrow.tasks, narrow.shape, executor)
    return Claim(group.tasks, group.task_shape, executor)


def gathering_claim(cluster: ClusterState, node: Node) -> Claim | None:
    """A wide worker's claim as several small tasks, if that is what it needs now.

    A busy Spark gives each core that comes free to a small task, so a wide task would never start.
    Small tasks gather the cores one by one.
    """
    group, spark = cluster.settings.plan.groups[node.group], cluster.spark_load
    if not cluster.can_choose_executors:  # the small tasks would be spread over several executors
        return None
    # Only a task of the worker's own shape tells a new worker which GPUs it has.
    needs_its_gpus = group.shape.gpus and not node.sharing.socket
    if spark and spark.busy and cluster.is_sharing and not needs_its_gpus:
        return group.narrow_claim
    return None


def is_stranded(node: Node) -> bool:
    """Whether it has failed so often to get its slots back that it is to be replaced."""
    return len(node.sharing.failed_claims) >= _CLAIMS_TO_TRY


def cancel_outdated_jobs(cluster: ClusterState) -> Iterator[Action]:
    """Cancels the job of an earlier epoch. Running tasks first get a moment to exit."""
    for node in cluster.nodes():
        is_old = node.has_job and node.job.epoch != node.epoch and not node.job.cancelled
        if is_old and node.state is not State.STOPPING:
            has_run = node.slot is Slot.PARKED and node.sharing.got_epoch == node.job.epoch
            parked_for = cluster.now - node.sharing.since
            if not has_run or parked_for >= cluster.timings.parked_tasks_exit_timeout:
                yield CancelJob(node)


def replace_stranded_workers(cluster: ClusterState) -> Iterator[Action]:
    """A worker that cannot get its slots back would hold up Ray's work for ever."""
    spark = cluster.spark_load
    limit = cluster.timings.return_timeout
    runs_nothing_else = spark and not spark.busy and spark.worker_jobs <= cluster.jobs_in_spark()
    for node in cluster.nodes(State.STARTING, *JOINED):
        if node.slot is Slot.RETURNING and runs_nothing_else:
            yield KeepTimer(Timer.RETURN_UNANSWERED, request := (node.node_id, node.epoch))
            if cluster.elapsed(Timer.RETURN_UNANSWERED, request) >= limit:
                problem = f"Spark ran no task for it on its executor in {limit:g} s."
                yield Withdraw(node, problem)
        if is_stranded(node) and node.state is State.RUNNING:
            yield RecordEvent(
                "degraded",
                f"Ray worker {node.node_id} cannot get its Spark slots back, so it is replaced. "
                "It stays until its objects and actors have gone. "
                f"{node.sharing.failed_claims[-1]}",
            )
            yield Drain(node, Cause.LENT, only_if_idle=False)
