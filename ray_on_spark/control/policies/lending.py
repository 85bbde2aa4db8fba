"""Frees slots for Spark by stopping idle workers that cannot park. This is called lending."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import Cause, Node, State

from ..actions import Action, Drain, KeepTimer
from ..load import Load
from ..state import ClusterState, Timer
from .deadlines import awaits_drain_answer
from .shares import spark_is_done


def lend_slots(cluster: ClusterState) -> Iterator[Action]:
    if cluster.elapsed(Timer.SPARK_WAITING) >= cluster.timings.lend_after_spark_waited:
        yield from (Drain(it, Cause.LENT, only_if_idle=True) for it in workers_to_lend(cluster))
    for group in cluster.groups:
        is_lending = any(is_being_lent(cluster, it) for it in cluster.nodes(group=group))
        if is_lending or (cluster.has_lent(group) and not spark_is_done(cluster)):
            yield KeepTimer(Timer.LENDING, group)


def workers_to_lend(cluster: ClusterState) -> list[Node]:
    """As many as Spark's waiting tasks need, beginning with the one that has idled longest."""
    spark = cluster.load_for_sharing
    if not (spark and spark.waiting_tasks and cluster.is_sharing):
        return []
    load, groups = cluster.ray_load or Load(), cluster.settings.plan.groups
    leaving = [it for it in cluster.nodes() if is_being_lent(cluster, it)]
    wanted = spark.waiting_tasks - sum(groups[node.group].slots for node in leaving)
    candidates = [
        it
        for it in cluster.nodes(State.RUNNING)
        if not (cluster.can_park(it) or it.is_parked or awaits_drain_answer(cluster, it))
    ]
    if cluster.registry.waits.has_gpu_pools and cluster.settings.plan.tasks_take_gpus:
        candidates = _without_the_last_gpu_worker(cluster, candidates, spark.total_slots)
    chosen = []
    for node in sorted(candidates, key=lambda it: -load.idle_seconds(it.ray_node_id)):
        if wanted <= 0 or load.idle_seconds(node.ray_node_id) < cluster.timings.lend_after_idle:
            break
        chosen.append(node)
        wanted -= groups[node.group].slots
    return chosen


def _without_the_last_gpu_worker(
    cluster: ClusterState, candidates: list[Node], total_slots: int
) -> list[Node]:
    """Spark's tasks would take its GPUs too, and then wait for an actor that needs one."""
    groups = cluster.settings.plan.groups
    with_gpus = [it for it in cluster.nodes(State.RUNNING) if groups[it.group].shape.gpus]
    if not with_gpus or groups[with_gpus[0].group].slots >= total_slots:
        return candidates
    is_any_staying = any(not (it in candidates or it.drain_request) for it in with_gpus)
    kept = None if is_any_staying else next((it for it in with_gpus if it in candidates), None)
    return [it for it in candidates if it is not kept]


def is_being_lent(cluster: ClusterState, node: Node) -> bool:
    """Whether it is ending for Spark's sake, and still has its slots."""
    if node.is_parked:
        return False
    if node.drain_request and awaits_drain_answer(cluster, node):
        return node.drain_request.cause is Cause.LENT
    return bool(node.attempts and node.ending and node.ending.cause is Cause.LENT)
