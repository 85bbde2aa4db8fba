"""What a worker node is: its states, the ways it can end, and its record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any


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
JOINED = (State.RUNNING, State.DRAINING)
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
# What is assumed when Ray removes a node, since it does not tell its provider why.
GUESSES = frozenset({Cause.GROUP_MAXIMUM, Cause.CLUSTER_MAXIMUM, Cause.NO_DEMAND, Cause.OUTDATED})


@dataclass(frozen=True)
class Ending:
    cause: Cause
    detail: str = ""
    exit_code: int | None = None
    log_tail: str = ""

    @property
    def failed(self) -> bool:
        return self.cause in FAILURES


@dataclass(frozen=True)
class DrainRequest:
    cause: Cause
    only_if_idle: bool
    asked_at: float


WakeupAddress = tuple[str, int]


@dataclass(frozen=True)
class Node:
    """Times are monotonic."""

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
    check_in_interval: float = 0.0
    # Every Spark task that holds a slot for the node, by Spark's id. Only the first runs it.
    attempts: Mapping[str, WakeupAddress] = field(default_factory=dict)
    boot_began_at: float | None = None
    drain_request: DrainRequest | None = None  # one that its raylet has not answered
    ending: Ending | None = None
    unexplained: bool = False  # Ray removed it, and has yet to be asked why
    job_cancelled: bool = False
    job_ended: bool = False
    cleared: bool = False  # its host has said that nothing of it is left
    problems: tuple[str, ...] = ()
    spilled_bytes: int = 0
    spill_folder: str = ""
    wants_logs: bool = False
    log_tail: str = ""

    @property
    def owner(self) -> str | None:
        return next(iter(self.attempts), None)

    @property
    def may_boot(self) -> bool:
        return self.boot_began_at is not None

    @property
    def failed(self) -> bool:
        return self.ending is not None and self.ending.failed

    def describe_failure(self) -> str:
        assert self.ending
        where = f" on {self.host}" if self.host else ""
        return (
            f"Ray worker {self.node_id}{where} failed ({self.ending.cause}): {self.ending.detail}\n"
            f"{self.ending.log_tail}"
        ).strip()

    def but(self, **changes: Any) -> Node:
        twin = object.__new__(Node)  # several times faster than dataclasses.replace
        twin.__dict__.update(self.__dict__, **changes)
        return twin
