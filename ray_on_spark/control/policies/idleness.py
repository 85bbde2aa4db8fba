"""The removals of unneeded workers that Ray's autoscaler does not make."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import LISTED, WAITING, Cause, Ending, State

from ...sizing.plan import GroupPlan
from ..actions import Action, Drain, Standing, Stop
from ..load import Load
from ..picture import Picture
from .deadlines import awaits_drain_answer

SECONDS_WITHOUT_DEMAND = 3.0


def cancel_unwanted_nodes(picture: Picture) -> Iterator[Action]:
    """A held or queued node goes with the demand that it was made for."""
    load = picture.ray_load
    if load is None or picture.registry.resizes or not picture.nodes(*WAITING):
        return
    for name, group in picture.groups.items():
        listed = picture.nodes(*LISTED, group=name)
        waiting = [node for node in listed if node.state in WAITING]
        short_of_floor = max(0, _floor(group, load) - (len(listed) - len(waiting)))
        surplus = waiting[short_of_floor + load.most_nodes_for_demand(group.shape) :]
        read_at = picture.ray.load.asked_at  # the demand for a newer node is not in it
        if surplus := [node for node in surplus if node.created_at < read_at]:
            yield Standing(("surplus", name))
            if picture.seconds_standing(("surplus", name)) >= SECONDS_WITHOUT_DEMAND:
                yield from (Stop(node, Ending(Cause.NO_DEMAND)) for node in surplus)


def remove_idle_nodes(picture: Picture) -> Iterator[Action]:
    """Autoscaler v1 has one idle timeout for all groups, so shorter ones are enforced here."""
    load = picture.ray_load
    if load is None or picture.registry.resizes or picture.settings.autoscaler != "v1":
        return
    longest = max(group.idle_timeout for group in picture.groups.values())
    for name, group in picture.groups.items():
        if group.idle_timeout < longest:
            running = picture.nodes(State.RUNNING, group=name)
            staying = [it for it in running if not awaits_drain_answer(picture, it)]
            idle = [it for it in staying if load.idle_seconds(it.ray_node_id) > group.idle_timeout]
            for node in idle[: max(0, len(staying) - _floor(group, load))]:
                yield Drain(node, Cause.IDLE, only_if_idle=True)


def _floor(group: GroupPlan, load: Load) -> int:
    return max(group.min_workers, load.most_nodes_for_constraints(group.shape))
