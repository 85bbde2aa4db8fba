"""Gives idle workers' slots to Spark while it has tasks waiting."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.jobs import SparkLoad
from ray_on_spark_server.nodes import JOINED, Cause, Ending, Node, State

from ...units import counted
from ..actions import Action, Drain, SetLending, Standing, Stop, Tell
from ..load import Load
from ..picture import Phase, Picture
from .deadlines import awaits_drain_answer

SECONDS_BEFORE_LENDING = 3.0
SECONDS_BEFORE_WARNING = 8.0
# Longer than the gap between two stages or jobs of one query.
SECONDS_OF_QUIET = 5.0
# For a Spark job that runs on, such as a stream, without wanting more slots than it has.
SECONDS_OF_CONTENTMENT = 30.0
_IDLE_SECONDS = 2.0  # a worker is also idle between two tasks, and before its first
_WAITING, _CONTENT, _QUIET = "Spark is waiting", "Spark is content", "Spark is quiet"
_BLOCKED, _WARNED = "Spark is blocked", "the user knows that Spark was blocked"


def lend_slots(picture: Picture) -> Iterator[Action]:
    if picture.phase is not Phase.RUNNING:
        return
    spark = picture.spark_load
    if spark and not spark.busy:
        yield Standing(_QUIET)
    yield Standing(_WAITING if spark and spark.waiting_tasks else _CONTENT)
    if picture.memory.lending:
        if _spark_is_done(picture):
            yield SetLending(False)
            yield Tell("returning", "Spark is done with the lent slots: workers return.")
            return
        yield from (Stop(node, Ending(Cause.LENT)) for node in picture.nodes(State.QUEUED))
    if not (spark and spark.waiting_tasks and picture.settings.lend_to_spark):
        return
    if picture.seconds_standing(_WAITING) < SECONDS_BEFORE_LENDING:
        return
    lenders = _lenders(picture, spark)
    if picture.memory.lending:
        yield from (Drain(node, Cause.LENT, only_if_idle=True) for node in lenders)
    elif lenders:  # first, so that neither a replacement nor a queued node takes a freed slot
        yield SetLending(True)
        yield Tell("lending", "Spark has tasks waiting: idle workers lend their slots.")


def warn_of_blocked_spark(picture: Picture) -> Iterator[Action]:
    if picture.phase is not Phase.RUNNING:
        return
    if picture.is_standing(_WARNED):
        if not _spark_is_done(picture):
            yield Standing(_WARNED)
        return
    spark, holders = picture.spark_load, picture.nodes(*JOINED)
    if spark and spark.waiting_tasks and not spark.running_tasks and holders:
        yield Standing(_BLOCKED)
        is_overdue = picture.seconds_standing(_BLOCKED) >= SECONDS_BEFORE_WARNING
        if is_overdue and not _a_slot_is_coming(picture, spark):
            yield Standing(_WARNED)
            yield Tell("spark_blocked", _warning(picture, spark, holders))


def _spark_is_done(picture: Picture) -> bool:
    spark = picture.spark_load
    if spark and spark.waiting_tasks:
        return False
    if spark and not spark.busy and picture.seconds_standing(_QUIET) >= SECONDS_OF_QUIET:
        return True
    return picture.seconds_standing(_CONTENT) >= SECONDS_OF_CONTENTMENT


def _a_slot_is_coming(picture: Picture, spark: SparkLoad) -> bool:
    if any(_is_being_lent(picture, it) for it in picture.nodes()):
        return True
    return picture.settings.lend_to_spark and bool(_lenders(picture, spark))


def _lenders(picture: Picture, spark: SparkLoad) -> list[Node]:
    """The workers that should give up their slots now, idlest first."""
    load, groups = picture.ray_load or Load(), picture.settings.plan.groups
    leaving = [it for it in picture.nodes() if _is_being_lent(picture, it)]
    wanted = spark.waiting_tasks - sum(groups[node.group].slots for node in leaving)
    staying = [it for it in picture.nodes(State.RUNNING) if not awaits_drain_answer(picture, it)]
    lenders = []
    for node in sorted(staying, key=lambda it: -load.idle_seconds(it.ray_node_id)):
        if wanted <= 0 or load.idle_seconds(node.ray_node_id) < _IDLE_SECONDS:
            break
        lenders.append(node)
        wanted -= groups[node.group].slots
    return lenders


def _is_being_lent(picture: Picture, node: Node) -> bool:
    if node.drain_request and awaits_drain_answer(picture, node):
        return node.drain_request.cause is Cause.LENT
    return bool(node.attempts and node.ending and node.ending.cause is Cause.LENT)


def _warning(picture: Picture, spark: SparkLoad, holders: list[Node]) -> str:
    shown = ", ".join(f"{it.node_id} ({_holding(it, picture.ray_load)})" for it in holders[:10])
    more = f" and {len(holders) - 10} more" if len(holders) > 10 else ""
    switch = "" if picture.settings.lend_to_spark else " lend_to_spark=True,"
    return (
        f"Spark has {counted(spark.waiting_tasks, 'task')} waiting and none running, while "
        f"Ray workers hold its slots: {shown}{more}. Let that work finish, end those actors, "
        "drop those objects or call cluster.scale(n, force=True); or start the cluster with"
        f"{switch} reserve_for_spark=1 or fewer workers."
    )


def _holding(node: Node, load: Load | None) -> str:
    ray_node = load.nodes.get(node.ray_node_id or "") if load else None
    if ray_node is None:
        return "its work is unknown"
    if ray_node.idle_seconds:
        return "idle"
    in_use = {
        name for name, total in ray_node.total.items() if ray_node.available.get(name, 0) < total
    }
    return "objects or actors" if in_use == {"object_store_memory"} else "tasks or actors"
