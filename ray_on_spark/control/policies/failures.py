"""Finds the true cause of a node's end, by asking Ray or Spark.

A node that Ray has removed is *explained*: the GCS has a reason for its death, and otherwise one is
inferred. A node that vanished from a container is *diagnosed*: only Spark hears from YARN or
Kubernetes, some seconds later, whether the container was killed for memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ray_on_spark_server.nodes import GUESSES, Cause, Ending, Node, State

from ..actions import (
    Action,
    AskRayAboutDeath,
    AskSparkAboutTask,
    ConcludeDiagnosis,
    ExplainRemoval,
    KeepTimer,
)
from ..state import ClusterState, Death, Phase, Timer

# Sent with a drain request, and read back from Ray's record of the node's death.
SCALED_DOWN = "the cluster was scaled down"
_SEEN_FROM_OUTSIDE = (Cause.CRASHED, Cause.OUT_OF_MEMORY)  # unless the node itself reported them
_VANISHED = (Cause.EXECUTOR_LOST, Cause.CONTACT_LOST, Cause.TASK_KILLED)


def explain_removals(cluster: ClusterState) -> Iterator[Action]:
    for node in cluster.nodes(State.RUNNING, State.STOPPING):
        if was_idle := _was_idle_long_enough(cluster, node):
            yield KeepTimer(Timer.IDLE_PAST_TIMEOUT, node.node_id)
        if node.unexplained:
            ending = _explanation(cluster, node, was_idle)
            yield ExplainRemoval(node, ending) if ending else AskRayAboutDeath(node)


def _explanation(cluster: ClusterState, node: Node, was_idle: bool) -> Ending | None:
    """None while it is worth waiting for Ray's answer."""
    so_far, error = node.ending, cluster.ray.load.error
    assert so_far
    is_a_guess = so_far.cause in GUESSES
    if node.node_id in cluster.ray.deaths:
        known = ending_from_death(cluster.ray.deaths[node.node_id])
        if known and (known.failed or is_a_guess):
            return known
        return Ending(Cause.IDLE) if so_far.cause is Cause.OUTDATED and was_idle else so_far
    if cluster.phase is Phase.CLOSING:
        return Ending(Cause.CLOSED) if is_a_guess else so_far
    timings = cluster.timings
    patience = timings.ray_reason_timeout_after_error if error else timings.ray_reason_timeout
    if cluster.seconds_since(node.state_since) < patience:
        return None
    if node.cleared and not is_a_guess:
        return so_far  # it was drained, and has reported a clean exit
    detail = f"Why Ray removed it is unknown. {error or 'The Ray head did not answer.'}"
    return Ending(Cause.CONTACT_LOST, detail)  # it may have died, so this counts as a failure


def ending_from_death(death: Death | None) -> Ending | None:
    """What the GCS's record of a node's death means. None if it says nothing useful."""
    reason, message = death or ("", "")
    if reason == "UNEXPECTED_TERMINATION":
        return Ending(Cause.CONTACT_LOST if "health check" in message else Cause.CRASHED, message)
    if reason == "AUTOSCALER_DRAIN_IDLE":
        # An idle raylet that we asked to drain can exit before its answer has arrived.
        return Ending(Cause.LENT if message == Cause.LENT else Cause.IDLE)
    if reason == "AUTOSCALER_DRAIN_PREEMPTED":
        if message == SCALED_DOWN:
            return Ending(Cause.ASKED_FOR, message)
        if message in (Cause.IDLE, Cause.LENT, Cause.DECOMMISSIONED):  # sent by the loop
            return Ending(Cause(message))
        return Ending(Cause.TERMINATED, f"Someone drained it: {message}")
    if "SIGTERM" in message:
        return Ending(Cause.TERMINATED, "Its raylet was sent SIGTERM.")
    return None


def _was_idle_long_enough(cluster: ClusterState, node: Node) -> bool:
    """Whether it had reached its idle timeout when Ray last listed it."""
    load = cluster.ray_load
    if load is None or node.ray_node_id not in load.nodes:
        return cluster.has_timer(Timer.IDLE_PAST_TIMEOUT, node.node_id)
    timeout = cluster.settings.plan.groups[node.group].idle_timeout
    return load.idle_seconds(node.ray_node_id) + cluster.timings.idle_time_lag >= timeout


def needs_diagnosis(node: Node, ending: Ending) -> bool:
    """Whether the failure of a worker in a container could be a kill for memory."""
    is_secondhand = ending.cause in _SEEN_FROM_OUTSIDE and not ending.log_tail
    return bool(node.executor and node.owner) and (is_secondhand or ending.cause in _VANISHED)


def diagnose_failures(cluster: ClusterState) -> Iterator[Action]:
    for node in cluster.nodes(State.STOPPING):
        if not node.awaits_diagnosis or node.unexplained:
            continue
        assert node.ending
        yield KeepTimer(Timer.DIAGNOSIS, node.node_id)
        waited = cluster.elapsed(Timer.DIAGNOSIS, node.node_id)
        by_spark = cluster.spark.task_failures.get(node.node_id)
        advice = cluster.settings.plan.worker_advice
        if node.ending.cause is Cause.OUT_OF_MEMORY:
            yield ConcludeDiagnosis(node, _with_advice(node.ending, advice))
        # TASK_KILLED is the answer to an earlier question, about the task and not its executor.
        elif by_spark and by_spark.cause is not Cause.TASK_KILLED:
            found = dataclasses.replace(by_spark, log_tail=node.ending.log_tail)
            yield ConcludeDiagnosis(node, _with_advice(found, advice))
        elif waited >= cluster.timings.spark_reason_timeout or cluster.phase is Phase.CLOSING:
            yield ConcludeDiagnosis(node, node.ending)
        else:
            yield AskSparkAboutTask(node)


def _with_advice(ending: Ending, advice: str) -> Ending:
    """Adds how to give the workers more memory, if that may help."""
    if advice in ending.detail:  # the node's supervisor has added it
        return ending
    if ending.cause is Cause.OUT_OF_MEMORY:
        return dataclasses.replace(ending, detail=f"{ending.detail} {advice}")
    if ending.exit_code == 137:  # YARN says no more than this when a cgroup kills the container
        hint = f"That is SIGKILL, which is often for memory. {advice}"
        return dataclasses.replace(ending, detail=f"{ending.detail} {hint}")
    return ending
