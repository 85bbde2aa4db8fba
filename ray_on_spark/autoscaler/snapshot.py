"""Turns the two records, the registry and Ray's load, into the parts of a status."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence

from ray_on_spark_server.jobs import SparkLoad
from ray_on_spark_server.nodes import Node, State

from ..control.load import Load, RayNode, Requests
from ..control.verdicts import DemandExplainer, Explanation
from ..reporting.status import (
    STORE,
    Bundle,
    Demand,
    EndedNode,
    GroupStatus,
    NodeStatus,
    Slots,
    Usage,
)
from ..sizing.plan import GroupPlan
from ..units import counted
from .request import is_synthetic


def usage(nodes: Iterable[RayNode]) -> dict[str, Usage]:
    sums: dict[str, Usage] = {}
    for node in nodes:
        for name, total in node.total.items():
            if not name.startswith("node:") and not is_synthetic(name):
                so_far = sums.get(name, Usage(0, 0))
                used = total - node.available.get(name, 0)
                sums[name] = Usage(round(so_far.used + used, 4), so_far.total + total)
    return dict(sorted(sums.items()))


def cluster_usage(load: Load, head: Node | None) -> dict[str, Usage]:
    """The head's store is left out: no worker's objects can go there when theirs are full."""
    workers = [it for key, it in load.nodes.items() if not head or key != head.ray_node_id]
    return (
        usage(load.nodes.values()) | {STORE: usage(workers).get(STORE, Usage(0, 0))}
        if load.nodes
        else {}
    )


def slots(spark: SparkLoad | None, nodes: Sequence[Node], groups: Mapping[str, GroupPlan]) -> Slots:
    if spark is None:
        return Slots()
    held = sum(
        groups[node.group].slots // groups[node.group].tasks * len(node.attempts) for node in nodes
    )
    free = max(0, spark.total_slots - held - spark.running_tasks)
    return Slots(spark.total_slots, held, free, spark.waiting_tasks)


def group_status(name: str, group: GroupPlan, nodes: Sequence[Node]) -> GroupStatus:
    running = sum(node.group == name and node.state is State.RUNNING for node in nodes)
    resources, labels = group.shape.ray_resources(), dict(group.shape.labels)
    return GroupStatus(name, group.min_workers, group.max_workers, running, resources, labels)


def node_status(node: Node, load: Load, reason: str) -> NodeStatus:
    ray_node = load.nodes.get(node.ray_node_id or "")
    return NodeStatus(
        node_id=node.node_id,
        group=node.group,
        state=node.state.value,
        reason=reason,
        host=node.host,
        spark_job_group_id=node.spark_job_group_id or None,
        ray_node_id=node.ray_node_id,
        age_seconds=time.monotonic() - node.created_at,
        idle_seconds=ray_node.idle_seconds if ray_node else None,
        resources=usage([ray_node] if ray_node else []),
        spilled_bytes=node.spilled_bytes,
        spill_folder=node.spill_folder,
    )


def why_in_its_state(node: Node, groups: Mapping[str, GroupPlan], spark_slots: Slots) -> str:
    if node.ending:
        return node.ending.cause.value
    if node.state is State.HELD:
        return node.held_because
    if node.state is not State.QUEUED:
        return ""
    needed = groups[node.group].slots
    if spark_slots.total is None or (spark_slots.free or 0) >= needed:
        return f"waiting for Spark to find {counted(needed, 'slot')} on one executor"
    return (
        f"waiting for {counted(needed, 'Spark slot')}: of {spark_slots.total}, Ray holds "
        f"{spark_slots.held_by_ray} and {spark_slots.free} are free"
    )


def ended_node(node: Node) -> EndedNode:
    assert node.ending
    return EndedNode(
        node_id=node.node_id,
        group=node.group,
        host=node.host,
        cause=node.ending.cause.value,
        failed=node.ending.failed,
        detail=node.ending.detail,
        exit_code=node.ending.exit_code,
        log_tail=node.ending.log_tail,
        seconds_ago=time.monotonic() - node.state_since,
    )


def seconds_since_heard(nodes: Sequence[Node]) -> dict[str, float]:
    heard = sorted((node.heard_at, node.node_id) for node in nodes if node.heard_at is not None)
    return {node_id: time.monotonic() - heard_at for heard_at, node_id in heard}


def demand(
    load: Load, explainer: DemandExplainer
) -> tuple[list[Demand], list[Demand], list[Demand]]:
    """Tasks and actors, placement groups, and constraints."""
    return (
        [
            _demand(f"task or actor {request}", {request: n}, explainer.pending({request: n}))
            for request, n in load.requests.items()
        ],
        [
            _demand(
                f"bundle {' or '.join(map(str, it.bundles))} of a {it.strategy} placement group",
                it.bundles,
                explainer.pending(it.needs()),
                it.strategy,
            )
            for it in load.placement_groups
        ],
        [
            _demand(f"request_resources {request}", {request: n}, explainer.constraint(request, n))
            for request, n in load.constraints.items()
        ],
    )


def _demand(text: str, requests: Requests, why: Explanation, strategy: str | None = None) -> Demand:
    bundles = [
        Bundle(dict(request.resources), {it.key: it.selector() for it in request.rules}, count)
        for request, count in requests.items()
    ]
    return Demand(text, bundles, why.verdict, why.reason, strategy)
