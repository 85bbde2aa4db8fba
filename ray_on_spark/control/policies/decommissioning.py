"""Workers whose executor Spark is about to lose: a spot machine, an evicted pod, a scale-in."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import LISTED, Cause, Ending, Node, State

from ..actions import Action, Drain, RecordEvent, Replace, Stop
from ..state import ClusterState
from .idleness import floor


def drain_workers_of_leaving_executors(cluster: ClusterState) -> Iterator[Action]:
    """Spark waits for the executor's tasks, and a worker's lasts until its work has ended."""
    doomed = [it for it in cluster.nodes(State.STARTING, State.RUNNING) if cluster.is_doomed(it)]
    for node in doomed:
        if node.state is State.STARTING:
            yield Stop(node, Ending(Cause.DECOMMISSIONED))
            continue
        yield RecordEvent(
            "draining",
            f"Spark is decommissioning the executor of Ray worker {node.node_id} on {node.host}. "
            "The worker takes no more work. What it still has when the executor goes is lost.",
        )
        yield Drain(node, Cause.DECOMMISSIONED, only_if_idle=False)
        if _would_not_be_missed_in_time(cluster, node, doomed):
            yield Replace(node)


def _would_not_be_missed_in_time(cluster: ClusterState, node: Node, doomed: list[Node]) -> bool:
    """Ray's autoscaler keeps the minimum, but sees a worker's actors only once they have died."""
    if (load := cluster.ray_load) is None or load.idle_seconds(node.ray_node_id):
        return False
    staying = [it for it in cluster.nodes(*LISTED, group=node.group) if it not in doomed]
    return len(staying) >= floor(cluster.groups[node.group], load)
