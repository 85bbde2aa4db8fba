"""What a worker node is: its states, the ways it can end, and its record."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum


class _Text(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class State(_Text):
    HELD = "held"  # known to Ray, but without a Spark job yet
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    DRAINING = "draining"
    STOPPING = "stopping"  # its ending is decided, but its Spark job is still there
    ENDED = "ended"


TRANSITIONS: dict[State, set[State]] = {
    State.HELD: {State.QUEUED, State.ENDED},
    State.QUEUED: {State.STARTING, State.STOPPING},
    State.STARTING: {State.RUNNING, State.STOPPING},
    State.RUNNING: {State.DRAINING, State.STOPPING},
    State.DRAINING: {State.STOPPING},
    State.STOPPING: {State.ENDED},
    State.ENDED: set(),
}

WAITING = (State.HELD, State.QUEUED)
# What Ray's autoscaler is shown and a group's maximum counts. A draining node is left out so
# that a lower maximum cannot make Ray stop it by force.
LISTED = (*WAITING, State.STARTING, State.RUNNING)


class Cause(_Text):
    IDLE = "idle"
    OUTDATED = "outdated"
    CLUSTER_MAXIMUM = "cluster maximum"
    GROUP_MAXIMUM = "group maximum"
    NO_DEMAND = "no longer needed"
    LENT = "lent to Spark"
    ASKED_FOR = "asked for"
    CANCELLED = "cancelled in Spark"
    CLOSED = "cluster closed"

    LAUNCH_FAILED = "launch failed"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out of memory"
    TASK_KILLED = "task killed"
    EXECUTOR_LOST = "executor lost"
    CONTACT_LOST = "contact lost"
    TERMINATED = "terminated from outside"


FAILURES = frozenset(
    {
        Cause.LAUNCH_FAILED,
        Cause.CRASHED,
        Cause.OUT_OF_MEMORY,
        Cause.TASK_KILLED,
        Cause.EXECUTOR_LOST,
        Cause.CONTACT_LOST,
        Cause.TERMINATED,
    }
)


@dataclass(frozen=True)
class Ending:
    cause: Cause
    detail: str = ""
    exit_code: int | None = None
    log_tail: str = ""

    @property
    def failed(self) -> bool:
        return self.cause in FAILURES


WakeupAddress = tuple[str, int]


@dataclass
class Node:
    """Times are monotonic. The registry hands out copies."""

    node_id: str
    group: str
    spark_job_group_id: str
    created_at: float
    state_since: float
    state: State = State.HELD
    held_because: str = ""
    host: str | None = None
    host_cores: int = 1
    ray_node_id: str | None = None
    heard_at: float | None = None
    # Every Spark task that holds a slot for the node. Only the first runs it.
    attempts: dict[str, WakeupAddress] = field(default_factory=dict)
    may_boot: bool = False
    ending: Ending | None = None
    cleared: bool = False  # its host has said that nothing of it is left
    problems: tuple[str, ...] = ()
    spilled_bytes: int = 0
    spill_folder: str = ""
    wants_logs: bool = False
    log_tail: str = ""

    @property
    def owner(self) -> str | None:
        return next(iter(self.attempts), None)


@dataclass(frozen=True)
class GroupLimits:
    max_nodes: int
    slots: int = 1  # Spark task slots that one node takes
    tasks: int = 1  # Spark tasks that hold those slots
