"""How many slots Ray may have now, and which workers its waiting work needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ray_on_spark_server.nodes import JOINED, LISTED, Node, Reason, Slot, State

from ...autoscaler.request import Request
from ..load import Load, PlacementGroup, RayNode
from ..picture import Picture

# Where the share falls inside one worker, that worker and Spark take turns within this time.
SECONDS_FOR_BOTH_TURNS = 12.0
# Ray's view of a worker that has just returned, and of the demand that it serves, lags so long.
SECONDS_TO_SETTLE = 0.5
WAITING, QUIET, ROOM = "Spark is waiting", "Spark is quiet", "Spark has a slot to spare"
BESIDE_FREE_SLOTS = "Spark's tasks wait beside free slots"
_SECONDS_TO_FILL_A_SLOT = 1.0
_SECONDS_BETWEEN_STAGES = 0.5


@dataclass(frozen=True)
class Shares:
    """In slots of Spark's default executors."""

    picture: Picture
    free: float
    spare: float  # what Spark has no use for
    allowance: float  # what Ray may have while it has work

    @classmethod
    def of(cls, picture: Picture) -> Shares:
        spark, settings = picture.spark_load, picture.settings
        if spark is None:
            return cls(picture, 0, math.inf, math.inf)
        free = max(0, spark.total_slots - spark.running_tasks - _taken(picture))
        if not (spark.busy and picture.is_sharing):
            return cls(picture, free, math.inf, math.inf)
        usable: float = spark.total_slots
        if picture.seconds_standing(BESIDE_FREE_SLOTS) >= _SECONDS_TO_FILL_A_SLOT:
            usable -= free  # another Ray cluster has them, or the tasks do not fit them
        spare = usable - spark.running_tasks - spark.waiting_tasks
        allowance = max(spare, settings.ray_share * usable, _widest_gang(picture))
        return cls(picture, free, spare, allowance)

    def size(self, node: Node) -> int:
        return _size(self.picture, node)

    def may_take(self, node: Node, taken: float) -> bool:
        """Whether a worker that has work may get slots, beside `taken` that Ray has."""
        if not self.size(node):
            return True
        part = (self.allowance - taken) / self.size(node)
        if part <= 0:
            return False
        picture = self.picture
        for other in picture.nodes(*JOINED):
            if other.slot is Slot.PARKED and other.reason is Reason.SHARE:
                parked_for = picture.now - other.slot_since
                if parked_for < _SECONDS_BETWEEN_STAGES:
                    return False
                if part < 1 and parked_for < _turn(1 - part, other.handover_seconds):
                    return False
        return True

    def must_leave(self, node: Node, taken: float) -> bool:
        """Whether a worker that has work must give up its slots, which are among `taken`."""
        if not self.size(node) or taken <= self.allowance:
            return False
        part = (self.allowance - taken) / self.size(node) + 1
        return part <= 0 or all(
            it.state in JOINED
            and it.slot is not Slot.RETURNING
            and self.picture.now - it.got_slots_at >= _turn(part, it.handover_seconds)
            for it in self.picture.nodes(State.QUEUED, State.STARTING, *JOINED)
            if it.slot is not Slot.PARKED and (it.state is not State.QUEUED or it is node)
        )

    def taken(self, *, with_queued: bool) -> float:
        """By workers that have slots or have asked for them, and are not about to end."""
        states = (State.STARTING, *JOINED, *([State.QUEUED] if with_queued else []))
        return sum(self.size(it) for it in self.picture.nodes(*states) if it.slot != Slot.PARKED)


def needed_workers(picture: Picture) -> set[str]:
    """Those with room for Ray's waiting work. The ones that have slots come first."""
    if (load := picture.ray_load) is None:
        return set()
    needed = {it.node_id for it in picture.nodes(State.RUNNING) if it.has_queue}
    if not (load.requests or load.placement_groups):
        return needed
    order = (Slot.HOLDING, Slot.RETURNING, Slot.LEAVING, Slot.PARKED)
    running = sorted(picture.nodes(State.RUNNING), key=lambda it: order.index(it.slot))
    rooms: list[_Room] = [
        (it, _room(picture, it, ray_node), ray_node.labels)
        for it in running
        if (ray_node := load.nodes.get(it.ray_node_id or ""))
    ]
    wants = [(load.requests, False), *map(_wants_of, load.placement_groups)]
    for requests, one_each in wants:
        for request, count in requests.items():
            if request.needs_compute:
                needed.update(it.node_id for it in _place(request, count, rooms, one_each))
    return needed


def may_lose_its_executor(picture: Picture, node: Node) -> bool:
    """Dynamic allocation takes one that has had no task for a while, whatever is parked there."""
    limit = picture.settings.plan.executor_idle_timeout
    without_slots = math.inf if node.slot is Slot.RETURNING else picture.now - node.slot_since
    return limit is not None and min(picture.seconds_standing(ROOM), without_slots) >= limit / 2


def parked_can_serve(picture: Picture, request: Request, parked: Iterable[Node]) -> bool:
    load = picture.ray_load or Load()
    ray_nodes = (load.nodes.get(it.ray_node_id or "") for it in parked)
    return request.needs_compute and any(
        request.copies_on(it.available | _compute_of(it), it.labels) for it in ray_nodes if it
    )


def _compute_of(ray_node: RayNode) -> dict[str, float]:
    return {name: ray_node.total.get(name, 0) for name in ("CPU", "GPU")}


_Room = tuple[Node, dict[str, float], Mapping[str, str]]


def _wants_of(group: PlacementGroup) -> tuple[dict[Request, int], bool]:
    return group.needs(), group.strategy == "STRICT_SPREAD"


def _room(picture: Picture, node: Node, ray_node: RayNode) -> dict[str, float]:
    is_settling = node.has_returned_since(picture.now - SECONDS_TO_SETTLE)
    return dict(ray_node.total if is_settling else ray_node.available)


def _place(request: Request, count: float, rooms: list[_Room], one_each: bool) -> list[Node]:
    """The nodes that get a part of them, each once for every one. Takes that from their room."""
    used: list[Node] = []
    for node, room, labels in rooms:
        copies = int(
            min(count - len(used), request.copies_on(room, labels), 1 if one_each else 1e9)
        )
        for name, amount in request.resources:
            room[name] = room.get(name, 0) - amount * copies
        if one_each and copies:
            room.clear()
        used += [node] * copies
    return used


def _widest_gang(picture: Picture) -> int:
    """A placement group starts whole or not at all, so it may go beyond Ray's share."""
    groups, widest = picture.settings.plan.groups, 0
    for gang in (picture.ray_load or Load()).placement_groups:
        rooms: list[_Room] = [
            (it, dict(groups[it.group].shape.ray_resources()), groups[it.group].shape.labels)
            for it in picture.nodes(*LISTED)
        ]
        requests, one_each = _wants_of(gang)
        used = [it for ask, count in requests.items() for it in _place(ask, count, rooms, one_each)]
        if len(used) == sum(requests.values()):
            sizes = {it.node_id: _size(picture, it) for it in used}
            widest = max(widest, sum(sizes.values()))
    return widest


def _turn(part: float, handover_seconds: float) -> float:
    """The time that the other engine's tasks ran over is made up for."""
    return part * SECONDS_FOR_BOTH_TURNS + handover_seconds * part / (1 - part)


def _size(picture: Picture, node: Node) -> int:
    group = picture.settings.plan.groups[node.group]
    return 0 if group.has_own_executors else group.slots


def _taken(picture: Picture) -> float:
    return sum(
        _size(picture, it) * (1 if it.slot is Slot.RETURNING else it.share_of_its_slots)
        for it in picture.nodes()
    )
