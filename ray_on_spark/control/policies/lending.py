"""An idle worker that cannot park gives Spark its slots by ending."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import Cause, Node, State

from ..actions import Action, Drain, Standing
from ..load import Load
from ..state import LENT, Picture
from .deadlines import awaits_drain_answer
from .shares import WAITING, spark_is_done

SECONDS_BEFORE_LENDING = 3.0
_IDLE_SECONDS = 2.0  # a worker is also idle between two tasks, and before its first


def lend_slots(picture: Picture) -> Iterator[Action]:
    ending = lenders(picture)
    if picture.seconds_standing(WAITING) >= SECONDS_BEFORE_LENDING:
        yield from (Drain(node, Cause.LENT, only_if_idle=True) for node in ending)
    for group in picture.groups:
        is_lending = any(is_being_lent(picture, it) for it in picture.nodes(group=group))
        if is_lending or (picture.has_lent(group) and not spark_is_done(picture)):
            yield Standing((LENT, group))


def lenders(picture: Picture) -> list[Node]:
    """The workers that should end now, idlest first."""
    spark = picture.spark_load
    if not (spark and spark.waiting_tasks and picture.is_sharing):
        return []
    load, groups = picture.ray_load or Load(), picture.settings.plan.groups
    leaving = [it for it in picture.nodes() if is_being_lent(picture, it)]
    wanted = spark.waiting_tasks - sum(groups[node.group].slots for node in leaving)
    staying = [
        it
        for it in picture.nodes(State.RUNNING)
        if not (picture.can_park(it) or it.is_parked or awaits_drain_answer(picture, it))
    ]
    chosen = []
    for node in sorted(staying, key=lambda it: -load.idle_seconds(it.ray_node_id)):
        if wanted <= 0 or load.idle_seconds(node.ray_node_id) < _IDLE_SECONDS:
            break
        chosen.append(node)
        wanted -= groups[node.group].slots
    return chosen


def is_being_lent(picture: Picture, node: Node) -> bool:
    if node.is_parked:
        return False
    if node.drain_request and awaits_drain_answer(picture, node):
        return node.drain_request.cause is Cause.LENT
    return bool(node.attempts and node.ending and node.ending.cause is Cause.LENT)
