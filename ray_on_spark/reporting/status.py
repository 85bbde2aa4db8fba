"""The snapshot that `RayCluster.status()` returns."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

from ..autoscaler.request import format_amount
from ..config.units import format_size
from ..console.text import one_line, printable
from ..control.explanations import Verdict

DEMAND_LIMIT = 100  # entries in each list of demand; the rest are counted in `demand_omitted`
_ROWS_IN_TEXT = 20
STORE = "object_store_memory"
_ON_ONE_LINE = ("Cause", "Usage", "Objects", "Spark slots")


@dataclass(frozen=True)
class Usage:
    used: float
    total: float


@dataclass(frozen=True)
class Holdings:
    """What is on a worker. `other_` counts what has no room for its name, or no name yet."""

    actors: dict[str, int] = dataclasses.field(default_factory=dict)  # by class
    other_actors: int = 0
    placement_groups: list[str] = dataclasses.field(default_factory=list)  # names, or else ids
    other_placement_groups: int = 0
    tasks: int = 0
    data_helpers: int = 0  # the tasks and actors of `to_ray` and `map_in_ray`
    object_bytes: int = 0  # in its store, without copies of other nodes' objects


@dataclass(frozen=True)
class NodeStatus:
    node_id: str
    group: str
    state: str
    reason: str  # why it waits, is parked, drains or stops
    host: str | None
    spark_job_group_id: str | None
    ray_node_id: str | None
    age_seconds: float
    idle_seconds: float | None
    resources: dict[str, Usage]
    spilled_bytes: int = 0  # on its disk now
    spill_folder: str = ""
    parked: bool = False  # it runs without Spark slots, and so starts no task that needs a CPU
    can_park: bool = False
    kept_by: str = ""  # what keeps it from handing its slots to a waiting Spark
    stays_for: str = ""  # what keeps it in the cluster
    holds: Holdings | None = None  # None: it was not asked, or did not answer


@dataclass(frozen=True)
class EndedNode:
    node_id: str
    group: str
    host: str | None
    cause: str
    failed: bool
    detail: str
    exit_code: int | None
    log_tail: str
    seconds_ago: float


@dataclass(frozen=True)
class GroupStatus:
    name: str
    min_workers: int
    max_workers: int
    running: int
    resources: dict[str, int]
    labels: dict[str, str]
    parked: int = 0  # of those that run

    def __str__(self) -> str:
        bounds = f"{self.min_workers} to {self.max_workers} allowed"
        parked = f" ({self.parked} parked)" if self.parked else ""
        return f"{self.name}: {self.running} running{parked}, {bounds}"


@dataclass(frozen=True)
class Bundle:
    resources: dict[str, float]
    label_selector: dict[str, str]
    count: int


@dataclass(frozen=True)
class Demand:
    """Tasks and actors of one shape, a `request_resources` constraint, or a placement group."""

    description: str
    bundles: list[Bundle]
    verdict: Verdict
    reason: str
    strategy: str | None = None

    @property
    def count(self) -> int:
        return sum(bundle.count for bundle in self.bundles)


@dataclass(frozen=True)
class Slots:
    """Spark's task slots. Each is None under Spark Connect, which does not show them."""

    total: int | None = None
    held_by_ray: int | None = None
    free: int | None = None
    waiting_tasks: int | None = None


@dataclass(frozen=True, repr=False)
class ClusterStatus:
    name: str
    state: str  # running, closed or failed
    failure: str | None
    autoscaler: str
    resources: dict[str, Usage]
    groups: list[GroupStatus]
    nodes: list[NodeStatus]
    seconds_since_heard: dict[str, float]  # by node id, slowest first
    ended_nodes: list[EndedNode]
    demand: list[Demand]
    placement_groups: list[Demand]
    constraints: list[Demand]
    demand_omitted: int
    slots: Slots
    lend_to_spark: bool
    lending: bool
    dashboard_link: str | None = None
    spilled_bytes: int = 0
    problems: list[str] = dataclasses.field(default_factory=list)  # on nodes that still run

    @property
    def infeasible(self) -> list[Demand]:
        return [it for it in self.all_demand() if it.verdict == "infeasible"]

    def all_demand(self) -> list[Demand]:
        return [*self.demand, *self.placement_groups, *self.constraints]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        lines = [self._title()]
        for title, rows in self._sections().items():
            if title in _ON_ONE_LINE:
                lines += [f"{title}: {row}" for row in rows]
            elif rows:
                lines += [f"{title}:", *(f"  {row}" for row in rows[:_ROWS_IN_TEXT])]
            if len(rows) > _ROWS_IN_TEXT:
                lines.append(f"  and {len(rows) - _ROWS_IN_TEXT} more")
        return printable("\n".join(lines))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from ..console.html import card

        return card(self._title(), self._sections(), {"Ray dashboard": self.dashboard_link})

    def _title(self) -> str:
        return f"Ray cluster {self.name}: {self.state} (autoscaler {self.autoscaler})"

    def _sections(self) -> dict[str, list[str]]:
        running = self.state == "running"
        return {
            "Cause": [self.failure] if self.failure else [],
            "Usage": [_describe_usage(self.resources)] if running else [],
            "Objects": [self._describe_objects()] if running else [],
            "Spark slots": [self._describe_slots()] if running else [],
            "Problems": self.problems,
            "Groups": [str(group) for group in self.groups],
            "Nodes": [_describe_node(node) for node in self.nodes],
            "Demand": [f"{it.count} x {it.description}. {it.reason}" for it in self.all_demand()],
            "Failures": [
                f"{it.node_id}, {it.seconds_ago:.0f} s ago: {it.cause}. {it.detail}"
                for it in reversed(self.ended_nodes)
                if it.failed
            ],
        }

    def _describe_objects(self) -> str:
        head = next((it.resources for it in self.nodes if it.group == "head"), {})
        stores = {"the workers' stores": self.resources.get(STORE), "the head's": head.get(STORE)}
        parts = [
            f"{format_size(it.used)} / {format_size(it.total)} in {where}"
            for where, it in stores.items()
            if it
        ]
        return ", ".join([*parts, f"{format_size(self.spilled_bytes)} spilled to disk"])

    def _describe_slots(self) -> str:
        slots = self.slots
        if slots.total is None:
            return "unknown"
        return (
            f"{slots.total} in all, {slots.held_by_ray} held by Ray, {slots.free} free"
            f"{'; lent to Spark' if self.lending else ''}"
        )


def _describe_usage(resources: dict[str, Usage]) -> str:
    return ", ".join(
        f"{format_amount(name, it.used)} / {format_amount(name, it.total)} {one_line(name)}"
        for name, it in resources.items()
        if name != STORE
    )


def _describe_node(node: NodeStatus) -> str:
    parts = [
        f"{node.state}{' and parked' * node.parked}{f' on {node.host}' if node.host else ''}",
        f"{node.age_seconds:.0f} s old",
    ]
    if node.idle_seconds:
        parts.append(f"idle for {node.idle_seconds:.0f} s")
    if cpus := node.resources.get("CPU"):
        parts.append(f"{cpus.used:g} / {cpus.total:g} CPU")
    reason = f" ({one_line(node.reason)})" if node.reason else ""
    stay = f"; stays for {node.stays_for}" if node.stays_for else ""
    return f"{node.node_id}: {', '.join(parts)}{reason}{stay}"
