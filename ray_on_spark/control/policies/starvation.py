"""Tells the user when placement groups leave a task no CPU, as trainers do to their Dataset."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, LISTED, Slot, State

from ...autoscaler.request import Request
from ...config.units import counted
from ..actions import Action, Standing, Tell
from ..explanations import DemandExplainer
from ..load import Load, RayNode
from ..state import Picture

SECONDS_BEFORE_WARNING = 10.0
_STARVED, _TOLD = "placement groups leave a task no CPU", "the user knows of the starved task"
_CPUS_OF_A_GROUP = re.compile(r"CPU_group_[0-9a-f]{36}")


def warn_of_starved_tasks(picture: Picture) -> Iterator[Action]:
    if (load := picture.ray_load) is None:
        return
    starved = next((it for it in load.requests if _is_starved(it, picture, load)), None)
    if starved is None:
        return
    yield Standing(_STARVED)
    if picture.seconds_standing(_STARVED) >= SECONDS_BEFORE_WARNING:
        yield Standing(_TOLD)
        if not picture.is_standing(_TOLD):
            yield Tell("starved", _warning(starved, picture, load))


def _is_starved(request: Request, picture: Picture, load: Load) -> bool:
    cpus = dict(request.resources).get("CPU", 0)
    homes = [it for it in load.nodes.values() if cpus and request.copies_on(it.total, it.labels)]
    if not homes or any(it.total["CPU"] - _reserved(it) > cpus - 1e-6 for it in homes):
        return False
    nodes = picture.nodes(*LISTED)
    if any(it.slot is not Slot.HOLDING or it.state is State.STARTING for it in nodes):
        return False  # a closed gate is a reservation too, and will open
    verdict = DemandExplainer(picture, load).pending({request: 1}).verdict
    return verdict == "at maximum" or _spark_is_full(picture)


def _reserved(node: RayNode) -> float:
    return sum(it for name, it in node.total.items() if _CPUS_OF_A_GROUP.fullmatch(name))


def _spark_is_full(picture: Picture) -> bool:
    """Of Ray's workers, so that no other can come."""
    groups = picture.groups.items()
    if all(it.room and len(picture.nodes(*JOINED, group=name)) >= it.room for name, it in groups):
        return True
    if (spark := picture.spark_load) is None:
        return False
    return picture.slots_held() >= (picture.settings.plan.max_slots or spark.total_slots)


def _warning(request: Request, picture: Picture, load: Load) -> str:
    reserved = sum(map(_reserved, load.nodes.values()))
    total = round(sum(it.total.get("CPU", 0) for it in load.nodes.values()))
    growth = "give Spark more cores"
    for name, group in picture.groups.items():
        has_room = group.room is None or group.room > group.max_workers
        if has_room and request.copies_on_shape(group.shape) and not _spark_is_full(picture):
            which = f", group={name!r}" if len(picture.groups) > 1 else ""
            growth = f"add a worker with cluster.adapt(maximum={group.max_workers + 1}{which})"
    return (
        f"Placement groups, such as those of Ray Train's workers or Tune's trials, reserve "
        f"{reserved:g} of the {counted(total, 'CPU')}, and no other worker can come. That leaves "
        f"no room for {counted(load.requests[request], 'task')} of {request}. If those feed the "
        "trainers a Dataset, the job hangs. Leave CPUs free, with a smaller num_workers or "
        f"resources_per_worker in ScalingConfig; or call materialize() before fit(); or {growth}."
    )
