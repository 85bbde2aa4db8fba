"""When a held node gets its Spark job, and room for it."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import Node, State

from ..actions import Action, Hold, ReleaseUnusedExecutors, Submit
from ..picture import Picture

_SECONDS_FOR_AN_EXECUTOR = 2.0


def submit_held_nodes(picture: Picture) -> Iterator[Action]:
    if not (held := picture.nodes(State.HELD)):
        return
    groups = picture.settings.plan.groups
    slots_taken = sum(groups[it.group].slots for it in picture.nodes() if it.state != State.HELD)
    for node in held:
        if not (why := _why_held(picture, node, slots_taken)):
            slots_taken += groups[node.group].slots
            yield Submit(node)
        elif why != node.held_because:
            yield Hold(node, why)


def make_room_for_own_executors(picture: Picture) -> Iterator[Action]:
    """Under dynamic allocation, idle default executors keep a profile's out for a minute."""
    plan, spark = picture.settings.plan, picture.spark_load
    if plan.max_slots is None or spark is None or spark.busy:
        return
    if any(
        plan.groups[node.group].task_shape
        and picture.seconds_since(node.state_since) > _SECONDS_FOR_AN_EXECUTOR
        for node in picture.nodes(State.QUEUED)
    ):
        yield ReleaseUnusedExecutors()


def _why_held(picture: Picture, node: Node, slots_taken: int) -> str:
    plan, reserved = picture.settings.plan, picture.settings.reserve_for_spark
    if picture.memory.lending:
        return "its slot is lent to Spark"
    if picture.now < picture.registry.backoff_until[node.group]:
        return "backing off after failures"
    # In local mode, a wide worker that got only some of its slots would sit on them.
    if picture.spark.shows_load and (reserved or any(it.tasks > 1 for it in plan.groups.values())):
        if (spark := picture.spark.load.value) is None:
            return "Spark has not said how many slots it has"
        limit = max(0, max(spark.total_slots, plan.max_slots or 0) - reserved)
        if slots_taken + plan.groups[node.group].slots > limit:
            return f"Ray may take {limit} of Spark's slots and has {slots_taken}"
    return ""
