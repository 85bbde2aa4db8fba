"""Whether a worker that vanished from its container was killed for memory.

Only Spark hears that from YARN or Kubernetes, some seconds after the worker has gone.

Why Ray removed a node: in its own words where it has any, or else inferred.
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

SCALED_DOWN = "the cluster was scaled down"


def explain_removals(cluster: ClusterState) -> Iterator[Action]:
    for node in cluster.nodes(State.RUNNING, State.STOPPING):
        if was_idle := _was_idle_long_enough(cluster, node):
            yield KeepTimer(Timer.IDLE_PAST_TIMEOUT, node.node_id)
        if node.unexplained:
            ending = _explanation(cluster, node, was_idle)
            yield ExplainRemoval(node, ending) if ending else AskRayAboutDeath(node)


def _explanation(cluster: ClusterState, node: Node, was_idle: bool) -> Ending | None:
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
    patience = (
        cluster.timings.ray_reason_timeout_after_error
        if error
        else cluster.timings.ray_reason_timeout
    )
    if cluster.seconds_since(node.state_since) < patience:
        return None
    if node.cleared and not is_a_guess:
        return so_far  # it was drained, and has said that it left in good order
    detail = f"Why Ray removed it is unknown. {error or 'The Ray head did not answer.'}"
    return Ending(Cause.CONTACT_LOST, detail)  # it may have died, so it is not called harmless


def ending_from_death(death: Death | None) -> Ending | None:
    reason, message = death or ("", "")
    if reason == "UNEXPECTED_TERMINATION":
        return Ending(Cause.CONTACT_LOST if "health check" in message else Cause.CRASHED, message)
    if reason == "AUTOSCALER_DRAIN_IDLE":
        # An idle raylet that we asked to drain can be gone before its answer is here.
        return Ending(Cause.LENT if message == Cause.LENT else Cause.IDLE)
    if reason == "AUTOSCALER_DRAIN_PREEMPTED":
        if message == SCALED_DOWN:
            return Ending(Cause.ASKED_FOR, message)
        if message in (Cause.IDLE, Cause.LENT, Cause.DECOMMISSIONED):  # our own words
            return Ending(Cause(message))
        return Ending(Cause.TERMINATED, f"Someone drained it: {message}")
    if "SIGTERM" in message:
        return Ending(Cause.TERMINATED, "Its raylet was sent SIGTERM.")
    return None


def _was_idle_long_enough(cluster: ClusterState, node: Node) -> bool:
    """When Ray last showed it."""
    load = cluster.ray_load
    if load is None or node.ray_node_id not in load.nodes:
        return cluster.has_timer(Timer.IDLE_PAST_TIMEOUT, node.node_id)
    timeout = cluster.settings.plan.groups[node.group].idle_timeout
    return load.idle_seconds(node.ray_node_id) + cluster.timings.idle_time_lag >= timeout


_SEEN_FROM_OUTSIDE = (Cause.CRASHED, Cause.OUT_OF_MEMORY)  # unless the node itself reported them
_VANISHED = (Cause.EXECUTOR_LOST, Cause.CONTACT_LOST, Cause.TASK_KILLED)


def needs_diagnosis(node: Node, ending: Ending) -> bool:
    is_hearsay = ending.cause in _SEEN_FROM_OUTSIDE and not ending.log_tail
    return bool(node.executor and node.owner) and (is_hearsay or ending.cause in _VANISHED)


def diagnose_failures(cluster: ClusterState) -> Iterator[Action]:
    for node in cluster.nodes(State.STOPPING):
        if not node.awaits_diagnosis or node.unexplained:
            continue
        assert node.ending
        yield KeepTimer(Timer.DIAGNOSIS, node.node_id)
        is_over = (
            cluster.elapsed(Timer.DIAGNOSIS, node.node_id) >= cluster.timings.spark_reason_timeout
        )
        sparks = cluster.spark.task_failures.get(node.node_id)
        advice = cluster.settings.plan.worker_advice
        if node.ending.cause is Cause.OUT_OF_MEMORY:
            yield ConcludeDiagnosis(node, _with_advice(node.ending, advice))
        elif sparks and sparks.cause is not Cause.TASK_KILLED:  # that answers an earlier question
            found = dataclasses.replace(sparks, log_tail=node.ending.log_tail)
            yield ConcludeDiagnosis(node, _with_advice(found, advice))
        elif is_over or cluster.phase is Phase.CLOSING:
            yield ConcludeDiagnosis(node, node.ending)
        else:
            yield AskSparkAboutTask(node)


def _with_advice(ending: Ending, advice: str) -> Ending:
    if advice in ending.detail:  # from its supervisor
        return ending
    if ending.cause is Cause.OUT_OF_MEMORY:
        return dataclasses.replace(ending, detail=f"{ending.detail} {advice}")
    if ending.exit_code == 137:  # all that YARN says where a cgroup does the killing
        hint = f"That is SIGKILL, which is often for memory. {advice}"
        return dataclasses.replace(ending, detail=f"{ending.detail} {hint}")
    return ending
