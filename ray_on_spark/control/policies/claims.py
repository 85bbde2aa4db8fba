"""What a worker's Spark job asks for, and what is done about one that comes to nothing."""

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
    """A busy Spark gives each core that comes free to a small task, so a wide one never starts."""
    group, spark = cluster.settings.plan.groups[node.group], cluster.spark_load
    if not cluster.can_choose_executors:  # small tasks would be spread over several
        return None
    # Only a task of the worker's own shape tells a new worker which GPUs it has.
    if (
        spark
        and spark.busy
        and cluster.is_sharing
        and (node.sharing.socket or not group.shape.gpus)
    ):
        return group.narrow_claim
    return None


def is_stranded(node: Node) -> bool:
    return len(node.sharing.failed_claims) >= _CLAIMS_TO_TRY


def end_old_jobs(cluster: ClusterState) -> Iterator[Action]:
    """Tasks that run leave by themselves. Those still in Spark's queue must be cancelled."""
    for node in cluster.nodes():
        is_old = node.has_job and node.job.epoch != node.epoch and not node.job.cancelled
        if is_old and node.state is not State.STOPPING:
            has_run = node.slot is Slot.PARKED and node.sharing.got_epoch == node.job.epoch
            if (
                not has_run
                or cluster.now - node.sharing.since >= cluster.timings.parked_tasks_exit_timeout
            ):
                yield CancelJob(node)


def replace_stranded_workers(cluster: ClusterState) -> Iterator[Action]:
    """One that cannot get its slots back would hold up Ray's work for ever."""
    spark = cluster.spark_load
    is_alone = spark and not spark.busy and spark.worker_jobs <= cluster.jobs_in_spark()
    for node in cluster.nodes(State.STARTING, *JOINED):
        if node.slot is Slot.RETURNING and is_alone:
            yield KeepTimer(Timer.RETURN_UNANSWERED, request := (node.node_id, node.epoch))
            if cluster.elapsed(Timer.RETURN_UNANSWERED, request) >= cluster.timings.return_timeout:
                seconds = cluster.timings.return_timeout
                problem = f"Spark ran no task for it on its executor in {seconds:g} s."
                yield Withdraw(node, problem)
        if is_stranded(node) and node.state is State.RUNNING:
            yield RecordEvent(
                "degraded",
                f"Ray worker {node.node_id} cannot get its Spark slots back, so it is replaced. "
                f"It stays until its objects and actors have gone. "
                f"{node.sharing.failed_claims[-1]}",
            )
            yield Drain(node, Cause.LENT, only_if_idle=False)
