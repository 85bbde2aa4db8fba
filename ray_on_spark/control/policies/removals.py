"""Makes the removals of workers that Ray's autoscaler does not make."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import LISTED, WAITING, Cause, Ending, Node, Reason, Slot, State

from ...sizing.plan import GroupPlan
from ..actions import Action, Drain, KeepTimer, RecordEvent, Replace, Stop
from ..load import Load
from ..state import ClusterState, Timer
from .deadlines import awaits_drain_answer
from .needs import needed_workers
from .shares import may_lose_its_executor


def cancel_unwanted_nodes(cluster: ClusterState) -> Iterator[Action]:
    """Cancels held and queued nodes once the demand that they were created for has gone."""
    load = cluster.ray_load
    if load is None or cluster.registry.resizes or not cluster.nodes(*WAITING):
        return
    for name, group in cluster.groups.items():
        listed = cluster.nodes(*LISTED, group=name)
        waiting = [node for node in listed if node.state in WAITING]
        short_of_least = max(0, least_workers(group, load) - (len(listed) - len(waiting)))
        decommissioned = sum(
            map(cluster.is_decommissioning, cluster.nodes(State.DRAINING, group=name))
        )
        wanted = max(short_of_least, decommissioned) + load.most_nodes_for_demand(group.shape)
        read_at = cluster.ray.load.asked_at  # it does not yet show the demand for a newer node
        if surplus := [node for node in waiting[wanted:] if node.created_at < read_at]:
            yield KeepTimer(Timer.SURPLUS_NODES, name)
            if cluster.elapsed(Timer.SURPLUS_NODES, name) >= cluster.timings.cancel_unwanted_after:
                yield from (Stop(node, Ending(Cause.NO_DEMAND)) for node in surplus)


def remove_idle_nodes(cluster: ClusterState) -> Iterator[Action]:
    """Autoscaler v1 has one idle timeout for all groups, so shorter ones are enforced here."""
    load = cluster.ray_load
    if load is None or cluster.registry.resizes or cluster.settings.autoscaler != "v1":
        return
    longest = max(group.idle_timeout for group in cluster.groups.values())
    for name, group in cluster.groups.items():
        if group.idle_timeout < longest:
            running = cluster.nodes(State.RUNNING, group=name)
            staying = [it for it in running if not awaits_drain_answer(cluster, it)]
            holding = [it for it in staying if it.slot is Slot.HOLDING]
            idle = [it for it in holding if load.idle_seconds(it.ray_node_id) > group.idle_timeout]
            for node in idle[: max(0, len(staying) - least_workers(group, load))]:
                yield Drain(node, Cause.IDLE, only_if_idle=True)


def remove_idle_parked_nodes(cluster: ClusterState) -> Iterator[Action]:
    """Ray's autoscaler mistakes a cordon for work, so it never removes a parked worker.

    Under dynamic allocation, such a worker also goes early if its executor is about to be released.
    """
    load = cluster.ray_load
    if load is None or cluster.registry.resizes:
        return
    for node in spare_workers(cluster):
        is_due = load.idle_seconds(node.ray_node_id) > cluster.groups[node.group].idle_timeout
        if is_due or may_lose_its_executor(cluster, node):
            yield Drain(node, Cause.IDLE, only_if_idle=False)


def spare_workers(cluster: ClusterState) -> list[Node]:
    """The parked workers that hold nothing, and are needed neither for work nor for a minimum."""
    load = cluster.ray_load
    parked = [it for it in cluster.nodes(State.RUNNING) if it.slot is Slot.PARKED]
    if load is None or not parked:
        return []
    needed, spare = needed_workers(cluster), []
    for name, group in cluster.groups.items():
        running = cluster.nodes(State.RUNNING, group=name)
        staying = sum(not awaits_drain_answer(cluster, it) for it in running)
        idle = [it for it in parked if it.group == name and load.idle_seconds(it.ray_node_id)]
        idle = [
            it for it in idle if it.node_id not in needed and it.sharing.reason is not Reason.LOST
        ]
        idle.sort(key=lambda it: -load.idle_seconds(it.ray_node_id))
        spare += idle[: max(0, staying - least_workers(group, load))]
    return spare


def least_workers(group: GroupPlan, load: Load) -> int:
    """The group's minimum, or more if `request_resources` asks for more."""
    return max(group.min_workers, load.most_nodes_for_constraints(group.shape))


def drain_decommissioned_workers(cluster: ClusterState) -> Iterator[Action]:
    """Drains the workers on executors that Spark is about to lose, as on a spot machine.

    Spark waits for such an executor's tasks, and a worker's task lasts until the worker's work has
    ended.
    """
    decommissioned = [
        it for it in cluster.nodes(State.STARTING, State.RUNNING) if cluster.is_decommissioning(it)
    ]
    for node in decommissioned:
        if node.state is State.STARTING:
            yield Stop(node, Ending(Cause.DECOMMISSIONED))
            continue
        yield RecordEvent(
            "draining",
            f"Spark is decommissioning the executor of Ray worker {node.node_id} on {node.host}. "
            "The worker takes no more work. What it still has when the executor goes is lost.",
        )
        yield Drain(node, Cause.DECOMMISSIONED, only_if_idle=False)
        if _needs_replacement_now(cluster, node, decommissioned):
            yield Replace(node)


def _needs_replacement_now(cluster: ClusterState, node: Node, decommissioned: list[Node]) -> bool:
    """Ray's autoscaler keeps up the minimum, but sees a worker's actors only after they die."""
    if (load := cluster.ray_load) is None or load.idle_seconds(node.ray_node_id):
        return False
    staying = [it for it in cluster.nodes(*LISTED, group=node.group) if it not in decommissioned]
    return len(staying) >= least_workers(cluster.groups[node.group], load)
