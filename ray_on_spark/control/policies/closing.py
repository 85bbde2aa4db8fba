"""Decides when the cluster closes by itself."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from ray_on_spark_server.nodes import Cause, Node, State

from ..actions import Action, AskAboutUserActivity, CloseCluster, KeepTimer
from ..explanations import is_scaling
from ..state import ClusterState, Phase, Timer

_FAILED_LAUNCHES_TO_CLOSE = 3


def close_if_it_cannot_go_on(cluster: ClusterState) -> Iterator[Action]:
    if cluster.phase is Phase.ASSEMBLING:
        return
    if cluster.head.exit_reason:
        yield CloseCluster(cluster.head.exit_reason, failed=True)
    elif cluster.spark.died:
        why = "Spark died: its JVM or its application was ended from outside."
        yield CloseCluster(why, failed=True)
    elif cluster.spark.stopped:
        yield CloseCluster("Spark has stopped.", failed=False)
    elif why := _why_autoscaler_is_missed(cluster) or _why_launches_are_hopeless(cluster):
        yield CloseCluster(why, failed=True)  # or Ray's calls would wait for ever


def close_if_unused(cluster: ClusterState) -> Iterator[Action]:
    """Closes a cluster with an idle limit once neither Ray nor the notebook is being used."""
    limit, load = cluster.settings.idle_limit, cluster.ray_load
    # Ray never reports a head with a connected driver as idle, so resource usage is what counts.
    if limit is None or load is None or load.is_in_use() or is_scaling(cluster):
        return
    yield KeepTimer(Timer.RAY_UNUSED)
    if cluster.phase is not Phase.ASSEMBLING and cluster.elapsed(Timer.RAY_UNUSED) > limit:
        away = cluster.spark.seconds_since_user_activity
        if away is not None and away > limit and not cluster.ray.load.error:
            why = f"Neither the notebook nor Ray was used for {limit / 60:g} minutes."
            yield CloseCluster(why, failed=False)
        else:
            yield AskAboutUserActivity()


def _why_autoscaler_is_missed(cluster: ClusterState) -> str:
    """Empty unless Ray's autoscaler keeps crashing while workers are needed."""
    if not (error := cluster.ray.broken_parts.get("autoscaler")):
        return ""
    is_short = any(
        len(cluster.nodes(State.RUNNING, group=name)) < group.min_workers
        for name, group in cluster.groups.items()
    )
    if is_short or is_scaling(cluster):
        return f"Ray's autoscaler cannot run, and workers are needed. {error}"
    return ""


def _why_launches_are_hopeless(cluster: ClusterState) -> str:
    """Empty unless no worker runs and each new one fails to launch."""
    history = cluster.registry.history
    tried = (it for it in reversed(history) if it.may_boot or _failed_to_launch(it))
    failed = list(itertools.takewhile(_failed_to_launch, tried))
    failing = {it.group for it in failed}
    if len(failed) < _FAILED_LAUNCHES_TO_CLOSE or any(
        _may_yet_run(it, failing) for it in cluster.nodes()
    ):
        return ""
    one_has_run = any(it.may_boot and not _failed_to_launch(it) for it in history)
    none_can_run = not one_has_run and failing == set(cluster.groups)
    timings = cluster.timings
    patience = timings.launch_patience_if_none_ran if none_can_run else timings.launch_patience
    if failed[0].state_since - failed[-1].state_since < patience:
        return ""
    return f"The last {len(failed)} workers failed to launch. {failed[0].describe_failure()}"


def _may_yet_run(node: Node, failing: Collection[str]) -> bool:
    return bool(node.ray_node_id) or (node.state is State.STARTING and node.group not in failing)


def _failed_to_launch(node: Node) -> bool:
    return node.ending is not None and node.ending.cause is Cause.LAUNCH_FAILED
