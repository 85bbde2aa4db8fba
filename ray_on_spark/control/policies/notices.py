"""Tells the user of two waits that may never end: Spark's for slots, and a task's for a CPU."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ray_on_spark_server.nodes import JOINED, LISTED, Node, Slot, State
from ray_on_spark_server.spark.jobs import SparkLoad

from ...autoscaler.request import Request
from ...config.units import counted
from ..actions import Action, KeepTimer, RecordEvent
from ..explanations import DemandExplainer
from ..load import Load, RayNode
from ..state import ClusterState, Phase, Timer
from .lending import is_being_lent, workers_to_lend
from .shares import spark_is_done

_WORKERS_SHOWN = 10
_CPUS_OF_A_GROUP = re.compile(r"CPU_group_[0-9a-f]{36}")


def warn_of_kept_slots(cluster: ClusterState) -> Iterator[Action]:
    """Names the Ray work that keeps Spark waiting, because of a setting or a GPU.

    If Spark has no task running, that is a warning, given once until Spark is done. If it is only
    slowed down, that is a notice, which names each actor or placement group once.
    """
    if cluster.phase is not Phase.RUNNING:
        return
    spark, timings = cluster.load_for_sharing, cluster.timings
    holders = [it for it in cluster.nodes(*JOINED) if not it.is_parked]
    kept = {it.node_id: (it.node_id, it.sharing.kept_by) for it in holders if it.sharing.kept_by}
    named = {name: it for name, it in kept.items() if cluster.has_timer(Timer.NAMED_TO_USER, it)}
    yield from (KeepTimer(Timer.NAMED_TO_USER, it) for it in named.values())
    is_recent = cluster.has_timer(Timer.NOTIFIED_OF_KEPT_SLOTS)
    since_notice = cluster.elapsed(Timer.NOTIFIED_OF_KEPT_SLOTS)
    if is_recent and since_notice < timings.slots_kept_notice_interval:
        yield KeepTimer(Timer.NOTIFIED_OF_KEPT_SLOTS)
    was_warned = cluster.has_timer(Timer.WARNED_OF_BLOCKED_SPARK) and not spark_is_done(cluster)
    if was_warned:
        yield KeepTimer(Timer.WARNED_OF_BLOCKED_SPARK)
    if not (spark and spark.waiting_tasks and holders):
        return
    untold = [it for it in holders if it.node_id not in named]
    if spark.running_tasks:
        untold = [it for it in untold if cluster.kept_by(it) and not is_recent]
        is_due = cluster.elapsed(Timer.SPARK_WAITING) >= timings.warn_spark_waiting_after
    else:
        yield KeepTimer(Timer.SPARK_BLOCKED)
        is_due = spark_blocked_for(cluster) >= timings.warn_spark_waiting_after and not was_warned
    if untold and is_due:
        yield from (KeepTimer(Timer.NAMED_TO_USER, it) for it in kept.values())
        yield KeepTimer(Timer.NOTIFIED_OF_KEPT_SLOTS)
        if spark.running_tasks:
            yield RecordEvent("slots_kept", _kept_slots_notice(cluster, spark, untold))
        else:
            yield KeepTimer(Timer.WARNED_OF_BLOCKED_SPARK)
            yield RecordEvent("spark_blocked", _blocked_warning(cluster, spark, holders))


def spark_blocked_for(cluster: ClusterState) -> float:
    """The seconds for which Spark has run nothing, with no slot about to come its way."""
    if _a_slot_is_coming(cluster):
        return 0
    turn = cluster.timings.time_slice_period if _may_be_rays_turn(cluster) else 0
    return max(0, cluster.elapsed(Timer.SPARK_BLOCKED) - turn)


def _may_be_rays_turn(cluster: ClusterState) -> bool:
    holders = (it for it in cluster.nodes(*JOINED) if not it.is_parked)
    is_any_willing = any(cluster.can_park(it) and not cluster.must_keep_gpus(it) for it in holders)
    return is_any_willing and cluster.is_sharing and cluster.settings.ray_share < 1


def _a_slot_is_coming(cluster: ClusterState) -> bool:
    return any(is_being_lent(cluster, it) for it in cluster.nodes()) or bool(
        workers_to_lend(cluster)
    )


def _kept_slots_notice(cluster: ClusterState, spark: SparkLoad, holders: list[Node]) -> str:
    return (
        f"Spark has {counted(spark.waiting_tasks, 'task')} waiting, and these Ray workers cannot "
        f"hand it their slots: {_listed(holders, None)}. To leave Spark more, use"
        f"{_setting_to_change(cluster)} reserve_for_spark or fewer workers."
    )


def _blocked_warning(cluster: ClusterState, spark: SparkLoad, holders: list[Node]) -> str:
    return (
        f"Spark has {counted(spark.waiting_tasks, 'task')} waiting and none running, while "
        f"Ray workers hold its slots: {_listed(holders, cluster.ray_load)}. Let that work finish, "
        "end it or call cluster.scale(n, force=True); or start the cluster with"
        f"{_setting_to_change(cluster)} reserve_for_spark=1 or fewer workers."
    )


def _setting_to_change(cluster: ClusterState) -> str:
    settings = cluster.settings
    if not settings.lend_to_spark:
        return " lend_to_spark=True,"
    if settings.ray_share == 1:
        return " a ray_share below 1,"
    return " spark.task.resource.gpu.amount=0," if settings.plan.tasks_take_gpus else ""


def _listed(holders: list[Node], load: Load | None) -> str:
    shown = (
        f"{it.node_id} ({it.sharing.kept_by or _work(it, load)})" for it in holders[:_WORKERS_SHOWN]
    )
    more = len(holders) - _WORKERS_SHOWN
    return ", ".join(shown) + (f" and {more} more" if more > 0 else "")


def _work(node: Node, load: Load | None) -> str:
    ray_node = load.nodes.get(node.ray_node_id or "") if load else None
    if ray_node is None:
        return "its work is unknown"
    if ray_node.idle_seconds:
        return "idle"
    return "tasks or actors" if ray_node.has_reservations else "objects or actors"


def warn_of_starved_tasks(cluster: ClusterState) -> Iterator[Action]:
    """Warns when placement groups leave a task no CPU, as trainers can to their own Dataset."""
    if (load := cluster.ray_load) is None:
        return
    starved = next((it for it in load.requests if _is_starved(it, cluster, load)), None)
    if starved is None:
        return
    yield KeepTimer(Timer.TASK_STARVED)
    if cluster.elapsed(Timer.TASK_STARVED) >= cluster.timings.warn_starved_after:
        yield KeepTimer(Timer.WARNED_OF_STARVED_TASK)
        if not cluster.has_timer(Timer.WARNED_OF_STARVED_TASK):
            yield RecordEvent("starved", _starvation_warning(starved, cluster, load))


def _is_starved(request: Request, cluster: ClusterState, load: Load) -> bool:
    cpus = dict(request.resources).get("CPU", 0)
    large_enough = [
        it for it in load.nodes.values() if cpus and request.copies_on(it.total, it.labels)
    ]
    if not large_enough or any(
        it.total["CPU"] - _reserved(it) > cpus - 1e-6 for it in large_enough
    ):
        return False
    nodes = cluster.nodes(*LISTED)
    if any(it.slot is not Slot.HOLDING or it.state is State.STARTING for it in nodes):
        return False  # a cordon also shows as a reservation, and it will be lifted
    verdict = DemandExplainer(cluster, load).pending({request: 1}).verdict
    return verdict == "at maximum" or _spark_is_full(cluster)


def _reserved(node: RayNode) -> float:
    """The node's CPUs that belong to placement groups."""
    return sum(it for name, it in node.total.items() if _CPUS_OF_A_GROUP.fullmatch(name))


def _spark_is_full(cluster: ClusterState) -> bool:
    """Whether Ray's workers have all the room there is, so that no other worker can start."""
    groups = cluster.groups.items()
    if all(it.room and len(cluster.nodes(*JOINED, group=name)) >= it.room for name, it in groups):
        return True
    if (spark := cluster.spark_load) is None:
        return False
    return cluster.slots_held() >= (cluster.settings.plan.max_slots or spark.total_slots)


def _starvation_warning(request: Request, cluster: ClusterState, load: Load) -> str:
    reserved = sum(map(_reserved, load.nodes.values()))
    total = round(sum(it.total.get("CPU", 0) for it in load.nodes.values()))
    growth = "give Spark more cores"
    for name, group in cluster.groups.items():
        has_room = group.room is None or group.room > group.max_workers
        if has_room and request.copies_on_shape(group.shape) and not _spark_is_full(cluster):
            which = f", group={name!r}" if len(cluster.groups) > 1 else ""
            growth = f"add a worker with cluster.adapt(maximum={group.max_workers + 1}{which})"
    return (
        f"Placement groups, such as those of Ray Train's workers or Tune's trials, reserve "
        f"{reserved:g} of the {counted(total, 'CPU')}, and no other worker can come. That leaves "
        f"no room for {counted(load.requests[request], 'task')} of {request}. If those feed the "
        "trainers a Dataset, the job hangs. Leave CPUs free, with a smaller num_workers or "
        f"resources_per_worker in ScalingConfig; or call materialize() before fit(); or {growth}."
    )
