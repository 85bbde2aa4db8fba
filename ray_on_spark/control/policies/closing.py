"""When the cluster closes by itself."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

from ray_on_spark_server.nodes import Cause, Node, State

from ..actions import Action, AskAboutUserActivity, CloseCluster, Standing
from ..explanations import is_scaling
from ..state import Phase, Picture

_ATTEMPTS = 3
# Failures this far apart are no passing trouble. There is more patience for a cluster that has
# worked, or has a group that still may.
_SECONDS_IF_NONE_CAN_RUN = 10.0
_SECONDS_OTHERWISE = 300.0
_UNUSED = "Ray is unused"


def close_if_it_cannot_go_on(picture: Picture) -> Iterator[Action]:
    if picture.phase is Phase.ASSEMBLING:
        return
    if picture.head.obituary:
        yield CloseCluster(picture.head.obituary, failed=True)
    elif picture.spark.died:
        why = "Spark died: its JVM or its application was ended from outside."
        yield CloseCluster(why, failed=True)
    elif picture.spark.stopped:
        yield CloseCluster("Spark has stopped.", failed=False)
    elif why := _lack_of_an_autoscaler(picture) or _hopeless_launches(picture):
        yield CloseCluster(why, failed=True)  # Ray's calls would wait for a worker for ever


def close_if_unused(picture: Picture) -> Iterator[Action]:
    limit, load = picture.settings.idle_limit, picture.ray_load
    # Ray never calls a head with a connected driver idle, so there only usage counts.
    if limit is None or load is None or load.is_in_use() or is_scaling(picture):
        return
    yield Standing(_UNUSED)
    if picture.phase is not Phase.ASSEMBLING and picture.seconds_standing(_UNUSED) > limit:
        away = picture.spark.seconds_since_user_activity
        if away is not None and away > limit and not picture.ray.load.error:
            why = f"Neither the notebook nor Ray was used for {limit / 60:g} minutes."
            yield CloseCluster(why, failed=False)
        else:
            yield AskAboutUserActivity()


def _lack_of_an_autoscaler(picture: Picture) -> str:
    if not (error := picture.ray.broken_parts.get("autoscaler")):
        return ""
    is_short = any(
        len(picture.nodes(State.RUNNING, group=name)) < group.min_workers
        for name, group in picture.groups.items()
    )
    if is_short or is_scaling(picture):
        return f"Ray's autoscaler cannot run, and workers are needed. {error}"
    return ""


def _hopeless_launches(picture: Picture) -> str:
    """If no worker runs and each new one fails to launch."""
    history = picture.registry.history
    tried = (it for it in reversed(history) if it.may_boot or _failed_to_launch(it))
    failed = list(itertools.takewhile(_failed_to_launch, tried))
    failing = {it.group for it in failed}
    if len(failed) < _ATTEMPTS or any(_gives_hope(it, failing) for it in picture.nodes()):
        return ""
    one_has_run = any(it.may_boot and not _failed_to_launch(it) for it in history)
    none_can_run = not one_has_run and failing == set(picture.groups)
    patience = _SECONDS_IF_NONE_CAN_RUN if none_can_run else _SECONDS_OTHERWISE
    if failed[0].state_since - failed[-1].state_since < patience:
        return ""
    return f"The last {len(failed)} workers failed to launch. {failed[0].describe_failure()}"


def _gives_hope(node: Node, failing: Collection[str]) -> bool:
    return bool(node.ray_node_id) or (node.state is State.STARTING and node.group not in failing)


def _failed_to_launch(node: Node) -> bool:
    return node.ending is not None and node.ending.cause is Cause.LAUNCH_FAILED
