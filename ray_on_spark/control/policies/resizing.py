"""Brings the workers, and Ray's autoscaler, in line with the bounds that the user set."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import LISTED, Cause, Ending, State

from ..actions import Action, Drain, Publish, ReadRayNow, ResizesApplied, Stop
from ..load import Load
from ..picture import Picture

SECONDS_TO_SEE_WHO_IS_IDLE = 1.0


def publish_bounds(picture: Picture) -> Iterator[Action]:
    """Ray force-stops nodes above its maximum, so that comes down only as they drain."""
    bounds = {
        name: (it.min_nodes, max(it.max_nodes, len(picture.nodes(*LISTED, group=name))))
        for name, it in picture.registry.bounds.groups.items()
    }
    if bounds != picture.memory.published:
        yield Publish(bounds)


def apply_resizes(picture: Picture) -> Iterator[Action]:
    """Each in its turn, so that `scale(0, force=True)` counts though `scale(2)` follows at once."""
    resizes = picture.registry.resizes
    if not resizes:
        return
    if _needs_newer_load(picture):
        yield ReadRayNow()
        return
    load = picture.ray_load or Load()
    staying, draining = picture.nodes(*LISTED), picture.nodes(State.DRAINING)
    staying.sort(key=lambda it: (LISTED.index(it.state), -load.idle_seconds(it.ray_node_id)))
    for resize in resizes:
        members = [
            it for it in staying if it.group == resize.group and it.created_at <= resize.asked_at
        ]
        leaving = members[: max(0, len(members) - resize.max_nodes)]
        gone = {node.node_id for node in leaving}
        staying = [node for node in staying if node.node_id not in gone]
        if resize.force:
            leaving += [node for node in draining if node.group == resize.group]
        for node in leaving:
            if node.ray_node_id and not resize.force:
                draining.append(node)
                yield Drain(node, Cause.ASKED_FOR, only_if_idle=False)
            else:
                yield Stop(node, Ending(Cause.ASKED_FOR))
    yield ResizesApplied(len(resizes))


def _needs_newer_load(picture: Picture) -> bool:
    """To choose among running workers, one of which may have got work just before the call."""
    resizes, reading = picture.registry.resizes, picture.ray.load
    if reading.error or picture.now - resizes[0].asked_at >= SECONDS_TO_SEE_WHO_IS_IDLE:
        return False
    return any(
        reading.asked_at < it.asked_at
        and 0 < it.max_nodes < len(picture.nodes(State.RUNNING, group=it.group))
        for it in resizes
    )
