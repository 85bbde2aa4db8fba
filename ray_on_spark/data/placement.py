"""Which Ray nodes a transfer may occupy, so that Spark is still left a slot to run it in.

These are pure functions of `cluster.status()`. A worker that can park gives its slot to Spark
whatever it holds, and beside any other worker Spark usually gets extra cores. Where it does not,
such a worker frees its slot only by ending, which needs it to have no actor and no block.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from ray_on_spark.node.spec import HEAD
from ray_on_spark.reporting.status import ClusterStatus, NodeStatus
from ray_on_spark.sizing.plan import ClusterPlan

# How long to wait for a worker to fall idle before saying that Spark cannot get a slot.
SECONDS_TO_FALL_IDLE = 10


def head(status: ClusterStatus) -> NodeStatus:
    return next(node for node in status.nodes if node.group == HEAD)


def ray_id(node: NodeStatus) -> str:
    """Ray's id of the head or of a running worker."""
    assert node.ray_node_id
    return node.ray_node_id


def workers(status: ClusterStatus) -> list[NodeStatus]:
    return [node for node in _in_state(status, "running") if node.ray_node_id]


def nodes_with_cpus(status: ClusterStatus) -> list[NodeStatus]:
    """The running workers, and the head if it was given CPUs."""
    return workers(status) + [it for it in [head(status)] if "CPU" in it.resources]


def idle_workers(status: ClusterStatus) -> list[NodeStatus]:
    return [node for node in workers(status) if node.idle_seconds]


def worker_is_coming(status: ClusterStatus) -> bool:
    is_any_parked = any(node.parked for node in workers(status))
    return is_any_parked or bool(_in_state(status, "held", "queued", "starting"))


def spark_has_slot(status: ClusterStatus) -> bool:
    """Whether Spark has a slot, or will soon, even if every running worker becomes occupied."""
    drained = [node for node in _in_state(status, "draining") if node.idle_seconds != 0]
    leaving = drained or _in_state(status, "stopping")
    unkept = (it for it in _in_state(status, "running", "draining") if not it.kept_by)
    will_park = any(it.can_park or status.slots.can_oversubscribe for it in unkept)
    will_lend = status.lend_to_spark and (will_park or _in_state(status, "starting"))
    not_rays = (status.slots.total or 0) - (status.slots.held_by_ray or 0)
    return bool(not_rays > 0 or leaving or will_lend)


def spark_can_run(status: ClusterStatus) -> bool:
    """Whether Spark has a slot, or can get that of a worker that is idle now."""
    return spark_has_slot(status) or bool(status.lend_to_spark and idle_workers(status))


def spark_can_grow(status: ClusterStatus, plan: ClusterPlan) -> bool:
    """Whether Spark may have slots beyond those that Ray holds, or get more."""
    total = status.slots.total  # 0 while lost executors are replaced
    return not total or total < (plan.max_slots or 0)


def has_no_slot_for_a_first_worker(status: ClusterStatus, plan: ClusterPlan) -> bool:
    if nodes_with_cpus(status) or _in_state(status, "starting") or spark_can_grow(status, plan):
        return False
    return not status.slots.free and bool(_in_state(status, "held", "queued"))


def can_spare_a_worker(status: ClusterStatus) -> bool:
    return status.lend_to_spark and len(workers(status)) > 1


def choose_receivers(status: ClusterStatus) -> list[NodeStatus]:
    """The workers that are to hold the blocks of `to_ray`. Empty if Spark would get no slot.

    If Spark has a slot, all workers are chosen. Otherwise up to half of them are left idle for it.
    """
    chosen = workers(status)
    if spark_has_slot(status):
        return chosen
    lendable = idle_workers(status)
    if not lendable or not can_spare_a_worker(status):
        return []
    for _ in range(min(len(lendable), len(chosen) // 2)):
        # Taking from the most crowded host leaves a receiver on as many hosts as possible.
        per_host = Counter(node.host for node in chosen)
        spare = max(lendable, key=lambda node: per_host[node.host])
        lendable.remove(spare)
        chosen.remove(spare)
    return chosen


def choose_serving_nodes(copies: Sequence[Collection[str]], status: ClusterStatus) -> list[str]:
    """For each block, the Ray node to serve it from, given the nodes that have a copy.

    Ray does not say which copy is the primary one, which keeps its node alive. Serving from another
    copy would pin a node that could otherwise leave. So this prefers a node that has the only copy
    of some block, and then one that is not idle. A block with no copy is a small one in the
    driver's memory, and is served from the head.
    """
    head_id = ray_id(head(status))
    # A draining node starts no server, but gives its blocks to one elsewhere.
    draining = {node.ray_node_id for node in _in_state(status, "draining")}
    others = [ray_id(node) for node in workers(status)] or [head_id]
    copies = [
        set(nodes) - draining or {others[number % len(others)]} if nodes else ()
        for number, nodes in enumerate(copies)
    ]
    pinned = {next(iter(nodes)) for nodes in copies if len(nodes) == 1}
    idle = {node.ray_node_id for node in idle_workers(status)}

    def cost(node_id: str) -> tuple[bool, bool, bool, str]:
        return node_id not in pinned, node_id in idle, node_id == head_id, node_id

    return [min(nodes, key=cost, default=head_id) for nodes in copies]


def why_spark_cannot_run(status: ClusterStatus) -> str:
    situation = f"Ray's workers hold every Spark slot ({status.slots.total}), and the transfer"
    if not status.lend_to_spark:
        return (
            f"{situation} needs one, but lend_to_spark is off. "
            "Turn it on, or lower max_workers to leave Spark a slot."
        )
    if kept := [f"{node.node_id} by {node.kept_by}" for node in status.nodes if node.kept_by]:
        return (
            f"{situation} needs one, but they are kept: {'; '.join(kept)}. End those, "
            "or leave Spark a slot with cluster.adapt(reserve_for_spark=1)."
        )
    if len(workers(status)) < 2:
        return (
            f"{situation} needs both a Ray worker and a Spark slot. "
            "Give Spark another slot, or use at least two smaller workers."
        )
    return (
        f"{situation} needs one, but no worker can be lent: each has a task, an actor or stored "
        "objects. Drop the Datasets, actors and references that you no longer need, "
        "or lower max_workers to leave Spark a slot."
    )


def _in_state(status: ClusterStatus, *states: str) -> list[NodeStatus]:
    return [node for node in status.nodes if node.group != HEAD and node.state in states]
