"""Which workers a group's floor keeps, whatever the idle timer says."""

from __future__ import annotations

from enum import Enum, auto

from ray_on_spark_server.nodes import State

from ..control.load import Load
from ..control.state import Picture


class Floor(Enum):
    MINIMUM = auto()
    REQUEST = auto()  # `request_resources`


def kept_by_floors(picture: Picture, load: Load) -> dict[str, Floor]:
    """By node id. Those that have been idle the longest go first, so the others are the floor."""
    kept: dict[str, Floor] = {}
    for name, group in picture.groups.items():
        running = picture.nodes(State.RUNNING, group=name)
        running.sort(key=lambda it: load.idle_seconds(it.ray_node_id))
        requested = load.most_nodes_for_constraints(group.shape)
        for floor, count in ((Floor.REQUEST, requested), (Floor.MINIMUM, group.min_workers)):
            # Above the floor, any busy worker may be the next to fall idle and go.
            kept |= {
                it.node_id: floor
                for it in running[:count]
                if len(running) <= count or load.idle_seconds(it.ray_node_id)
            }
    return kept
