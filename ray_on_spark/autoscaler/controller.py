"""Looks at Ray and Spark once a tick, and has the scaler, lender and narrator act on it."""

from __future__ import annotations

import dataclasses
import time
from collections import deque
from collections.abc import Callable

from ray_on_spark_server.jobs import SparkJobs, SparkLoad
from ray_on_spark_server.nodes import Node, State
from ray_on_spark_server.registry import Registry

from ..config import ClusterConfig
from ..control.load import Load
from ..control.verdicts import DemandExplainer
from ..reporting.status import DEMAND_LIMIT, ClusterStatus
from ..sizing.plan import ClusterPlan
from . import snapshot
from .lending import Lender
from .narrator import Narrator
from .scaler import Gcs, Scaler

_SAMPLES = 1000
_SECONDS_FOR_AN_EXECUTOR = 2.0


@dataclasses.dataclass
class Controller:
    name: str
    autoscaler: str
    config: ClusterConfig
    plan: ClusterPlan
    spark: SparkJobs
    gcs: Gcs
    registry: Registry
    scaler: Scaler
    lender: Lender
    narrator: Narrator
    reword: Callable[[str], str] = str
    last_ray_activity: float = dataclasses.field(default_factory=time.monotonic)
    latest: ClusterStatus | None = None
    # Time, running workers and pending requests, at each change.
    samples: deque[tuple[float, int, int]] = dataclasses.field(
        default_factory=lambda: deque(maxlen=_SAMPLES)
    )

    def tick(self, head: Node, may_lend: bool) -> None:
        self.narrator.tell_changes()
        spark, load = self.spark.load(), self.gcs.load()
        self.limit_slots(spark)
        self.scaler.tidy(load, enforce_idle_timeouts=self.autoscaler == "v1")
        if spark and may_lend:
            self.lender.tick(spark, load)
        if spark and not spark.busy and self._waits_for_own_executor():
            self.spark.release_unused_executors()
        self.latest = status = self.status(head, spark, load)
        self._sample(status)
        self.narrator.tell_conditions(status)
        # Ray never calls a head with a connected driver idle, so there only usage counts.
        if load.is_in_use() or any(it.verdict == "scaling" for it in status.all_demand()):
            self.last_ray_activity = time.monotonic()

    def limit_slots(self, spark: SparkLoad | None) -> None:
        # In local mode, a wide worker that got only some of its slots would sit on them.
        wide = any(group.tasks > 1 for group in self.plan.groups.values())
        if spark and (self.config.reserve_for_spark or wide):
            total = max(spark.total_slots, self.plan.max_slots or 0)
            self.registry.limit_slots(max(0, total - self.config.reserve_for_spark))

    def status(self, head: Node | None, spark: SparkLoad | None, load: Load) -> ClusterStatus:
        groups, nodes = self.scaler.groups, self.registry.nodes()
        slots = snapshot.slots(spark, nodes, groups)
        explainer = DemandExplainer(load, groups, self.plan.max_workers, nodes)
        demand = snapshot.demand(load, explainer)
        listed = [
            [dataclasses.replace(it, reason=self.reword(it.reason)) for it in kind[:DEMAND_LIMIT]]
            for kind in demand
        ]
        everyone = [head, *nodes] if head else nodes
        return ClusterStatus(
            name=self.name,
            state="running",
            failure=None,
            autoscaler=self.autoscaler,
            resources=snapshot.cluster_usage(load, head),
            groups=[snapshot.group_status(name, group, nodes) for name, group in groups.items()],
            nodes=[
                snapshot.node_status(node, load, snapshot.why_in_its_state(node, groups, slots))
                for node in everyone
            ],
            seconds_since_heard=snapshot.seconds_since_heard(everyone),
            ended_nodes=[snapshot.ended_node(node) for node in self.registry.history()],
            demand=listed[0],
            placement_groups=listed[1],
            constraints=listed[2],
            demand_omitted=sum(max(0, len(kind) - DEMAND_LIMIT) for kind in demand),
            slots=slots,
            lend_to_spark=self.lender.enabled and spark is not None,
            lending=self.lender.lending,
            spilled_bytes=sum(node.spilled_bytes for node in everyone),
            problems=[f"{node.node_id}: {it}" for node in everyone for it in node.problems],
        )

    def _waits_for_own_executor(self) -> bool:
        """Under dynamic allocation, idle default executors keep a profile's out for a minute."""
        return self.plan.max_slots is not None and any(
            self.plan.groups[node.group].task_shape
            and time.monotonic() - node.state_since > _SECONDS_FOR_AN_EXECUTOR
            for node in self.registry.nodes(State.QUEUED)
        )

    def _sample(self, status: ClusterStatus) -> None:
        workers = sum(group.running for group in status.groups)
        demand = sum(it.count for it in status.all_demand() if it.verdict != "met")
        if not self.samples or self.samples[-1][1:] != (workers, demand):
            self.samples.append((time.monotonic(), workers, demand))
