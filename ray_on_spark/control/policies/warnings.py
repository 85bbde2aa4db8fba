"""Tells the user what keeps Spark waiting, once."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, Node
from ray_on_spark_server.spark.jobs import SparkLoad

from ...config.units import counted
from ..actions import Action, Standing, Tell
from ..load import Load
from ..state import Phase, Picture
from .lending import is_being_lent, lenders
from .shares import WAITING, spark_is_done

SECONDS_BEFORE_WARNING = 8.0
_SECONDS_BETWEEN_WARNINGS = 300.0  # of new actors and placement groups, while Spark gets on
_WORKERS_SHOWN = 10
_BLOCKED, _WARNED = "Spark is blocked", "the user knows that Spark was blocked"
_RECENT = "the user was lately told what keeps slots"


def warn_of_kept_slots(picture: Picture) -> Iterator[Action]:
    if picture.phase is not Phase.RUNNING:
        return
    spark = picture.spark_load
    holders = [it for it in picture.nodes(*JOINED) if not it.is_parked]
    kept = {it.node_id: ("told", it.node_id, it.kept_by) for it in holders if it.kept_by}
    yield from (Standing(it) for it in kept.values() if picture.is_standing(it))
    is_recent = picture.is_standing(_RECENT)
    if is_recent and picture.seconds_standing(_RECENT) < _SECONDS_BETWEEN_WARNINGS:
        yield Standing(_RECENT)
    if was_warned := picture.is_standing(_WARNED) and not spark_is_done(picture):
        yield Standing(_WARNED)
    if not (spark and spark.waiting_tasks and holders):
        return
    untold = [it for it in holders if not picture.is_standing(kept.get(it.node_id))]
    if spark.running_tasks:
        untold = [it for it in untold if it.kept_by and not is_recent]
        is_due = picture.seconds_standing(WAITING) >= SECONDS_BEFORE_WARNING
    else:
        yield Standing(_BLOCKED)
        is_overdue = picture.seconds_standing(_BLOCKED) >= SECONDS_BEFORE_WARNING
        is_due = is_overdue and not was_warned and not _a_slot_is_coming(picture)
    if untold and is_due:
        yield from map(Standing, [*kept.values(), _RECENT])
        if spark.running_tasks:
            yield Tell("slots_kept", _notice(spark, untold))
        else:
            yield Standing(_WARNED)
            yield Tell("spark_blocked", _warning(picture, spark, holders))


def _a_slot_is_coming(picture: Picture) -> bool:
    return any(is_being_lent(picture, it) for it in picture.nodes()) or bool(lenders(picture))


def _notice(spark: SparkLoad, holders: list[Node]) -> str:
    return (
        f"Spark has {counted(spark.waiting_tasks, 'task')} waiting, and these Ray workers cannot "
        f"hand it their slots: {_listed(holders, None)}. An actor with num_cpus=0 keeps no slot."
    )


def _warning(picture: Picture, spark: SparkLoad, holders: list[Node]) -> str:
    switch = "" if picture.settings.lend_to_spark else " lend_to_spark=True,"
    return (
        f"Spark has {counted(spark.waiting_tasks, 'task')} waiting and none running, while "
        f"Ray workers hold its slots: {_listed(holders, picture.ray_load)}. Let that work finish, "
        "end it or call cluster.scale(n, force=True); or start the cluster with"
        f"{switch} reserve_for_spark=1 or fewer workers."
    )


def _listed(holders: list[Node], load: Load | None) -> str:
    shown = (f"{it.node_id} ({it.kept_by or _work(it, load)})" for it in holders[:_WORKERS_SHOWN])
    more = len(holders) - _WORKERS_SHOWN
    return ", ".join(shown) + (f" and {more} more" if more > 0 else "")


def _work(node: Node, load: Load | None) -> str:
    ray_node = load.nodes.get(node.ray_node_id or "") if load else None
    if ray_node is None:
        return "its work is unknown"
    if ray_node.idle_seconds:
        return "idle"
    return "tasks or actors" if ray_node.is_computing else "objects or actors"
