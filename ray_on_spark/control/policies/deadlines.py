"""Limits how long a node may stay in each state.

The driver enforces every deadline, because the node itself may have vanished.
"""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Cause, Ending, Node, State

from ..actions import (
    Abandon,
    Action,
    AskRayAboutDeath,
    AskSparkAboutTask,
    CancelJob,
    Drain,
    KeepTimer,
    Stop,
)
from ..state import ClusterState, Timer
from .failures import ending_from_death


def fail_tasks_that_never_come(cluster: ClusterState) -> Iterator[Action]:
    """A node may wait for its tasks for as long as Spark is full, but not beside free slots."""
    spark = cluster.spark_load
    lacking = [it for it in cluster.nodes(State.QUEUED, State.STARTING) if not it.may_boot]
    if spark is None or spark.busy or not lacking:
        return
    if spark.worker_jobs > cluster.jobs_in_spark():
        return  # another notebook's cluster may have the slots that look free
    free, limit = spark.total_slots - cluster.slots_held(), cluster.timings.task_start_timeout
    for node in lacking:
        group = cluster.settings.plan.groups[node.group]
        if (missing := node.job.claim.tasks - len(node.attempts)) <= 0:
            continue  # it has its slots, and waits for other nodes on its host to boot
        free -= missing * group.slots // node.job.claim.tasks
        if group.task_shape or free < 0:
            return  # it, and those behind it, may be waiting for an executor
        yield KeepTimer(Timer.QUEUED_BESIDE_FREE_SLOT, node.node_id)
        if cluster.elapsed(Timer.QUEUED_BESIDE_FREE_SLOT, node.node_id) >= limit:
            detail = f"Spark has had a free slot for {limit:g} s, but its task never checked in."
            yield Stop(node, Ending(Cause.CONTACT_LOST, detail))


def fail_silent_nodes(cluster: ClusterState) -> Iterator[Action]:
    """A lost executor leaves nothing to report the loss, and Spark only retries the task."""
    timings = cluster.timings
    for node in cluster.nodes(State.STARTING, *JOINED):
        assert node.heartbeat.at is not None
        silence = cluster.seconds_since(node.heartbeat.at)
        overdue = silence - 2 * node.heartbeat.interval
        if overdue <= 0 and not _spark_lacks_its_executor(cluster, node):
            continue
        has_joined = node.ray_node_id is not None
        limit = timings.joined_silence_timeout if has_joined else timings.starting_silence_timeout
        if failure := cluster.spark.task_failures.get(node.node_id):
            yield Stop(node, failure)
        elif overdue >= limit and not _ray_has_it(cluster, node):
            detail = f"Its task has not checked in for {silence:.0f} s."
            yield Stop(node, Ending(Cause.CONTACT_LOST, detail))
        else:
            yield AskSparkAboutTask(node)


def fail_slow_boots(cluster: ClusterState) -> Iterator[Action]:
    limit = cluster.timings.boot_timeout
    for node in cluster.nodes(State.STARTING):
        began = node.boot_began_at
        if began is not None and cluster.seconds_since(began) >= limit:
            yield Stop(node, Ending(Cause.LAUNCH_FAILED, f"Ray did not start within {limit:g} s."))


def fail_nodes_that_ray_lost(cluster: ClusterState) -> Iterator[Action]:
    """Ray's autoscaler usually notices first, but it may be down, and it sees no draining node."""
    if (load := cluster.ray_load) is None:
        return
    for node in cluster.nodes(*JOINED):
        if node.ray_node_id in load.nodes:
            continue
        yield KeepTimer(Timer.MISSING_FROM_RAY, node.node_id)
        missing_for = cluster.elapsed(Timer.MISSING_FROM_RAY, node.node_id)
        if missing_for < cluster.timings.missing_from_ray_timeout:
            continue
        if node.node_id in cluster.ray.deaths:
            known = ending_from_death(cluster.ray.deaths[node.node_id])
            yield Stop(node, known or Ending(Cause.CONTACT_LOST, "Ray no longer lists it."))
        else:
            yield AskRayAboutDeath(node)


def repeat_drains(cluster: ClusterState) -> Iterator[Action]:
    """Repeats the request until the raylet answers. The drain itself has no deadline."""
    for node in cluster.nodes(State.DRAINING):
        if node.drain_request and not awaits_drain_answer(cluster, node):
            yield Drain(node, node.drain_request.cause, only_if_idle=False)


def end_stopping_nodes(cluster: ClusterState) -> Iterator[Action]:
    """Cancels a stopping node's job, and abandons the node if even that does not end it.

    A node with a task first gets time to exit, so that it cleans up before its slot is reused.
    """
    for node in cluster.nodes(State.STOPPING):
        if node.unexplained:
            continue
        waited = cluster.seconds_since(node.state_since)
        if not node.has_job:
            if waited >= cluster.timings.graceful_stop_timeout and not node.awaits_diagnosis:
                yield Abandon(node)
        elif not node.job.cancelled:
            if not node.share_of_its_slots or waited >= cluster.timings.graceful_stop_timeout:
                yield CancelJob(node)
        elif waited >= cluster.timings.job_end_timeout:
            yield Abandon(node)


def awaits_drain_answer(cluster: ClusterState, node: Node) -> bool:
    request, limit = node.drain_request, cluster.timings.drain_answer_timeout
    return request is not None and cluster.now - request.asked_at < limit


def _spark_lacks_its_executor(cluster: ClusterState, node: Node) -> bool:
    ids = spark.executor_ids if (spark := cluster.spark_load) else None
    return bool(ids is not None and node.executor and node.executor[1] not in ids)


def _ray_has_it(cluster: ClusterState, node: Node) -> bool:
    return cluster.ray_load is not None and node.ray_node_id in cluster.ray_load.nodes
