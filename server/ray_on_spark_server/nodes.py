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
    State.HELD: {State.QUEUED, State.STOPPING, State.ENDED},
    State.QUEUED: {State.HELD, State.STARTING, State.STOPPING},
    State.STARTING: {State.HELD, State.RUNNING, State.STOPPING},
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


class Slot(_Text):
    """Where a worker stands with its Spark slots. In all but the first, its cordon is closed."""

    HOLDING = "holding"
    LEAVING = "leaving"  # it has them until its running tasks end
    PARKED = "parked"
    RETURNING = "returning"  # it has asked Spark for them


SLOT_TRANSITIONS: dict[Slot, set[Slot]] = {
    Slot.HOLDING: {Slot.LEAVING, Slot.PARKED},
    Slot.LEAVING: {Slot.HOLDING, Slot.LEAVING, Slot.PARKED},
    Slot.PARKED: {Slot.RETURNING},
    Slot.RETURNING: {Slot.HOLDING, Slot.PARKED},
}
WITHOUT_SLOTS = (Slot.PARKED, Slot.RETURNING)


class Reason(_Text):
    """Why a worker gives up its slots."""

    IDLE = "it had no task, and Spark had tasks waiting"
    SHARE = "both engines have work, and Ray had more than its share"
    LOST = "its Spark task was cancelled or killed"


class Cause(_Text):
    IDLE = "idle"
    OUTDATED = "outdated"
    CLUSTER_MAXIMUM = "cluster maximum"
    GROUP_MAXIMUM = "group maximum"
    NO_DEMAND = "no longer needed"
    LENT = "lent to Spark"
    ASKED_FOR = "asked for"
    CANCELLED = "cancelled in Spark"
    DECOMMISSIONED = "executor decommissioned"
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


ALL_JOBS_CANCELLED = Ending(Cause.CANCELLED, "All of Spark's jobs were cancelled.")


@dataclass(frozen=True)
class TaskShape:
    """What each task asks Spark for, where that is not the application's default."""

    cpus: int
    gpus: int


# Its host and its id. Compare only ids: Spark may spell an IPv6 host otherwise than a task does.
ExecutorName = tuple[str, str]
LOCAL_EXECUTOR = ("localhost", "driver")


@dataclass(frozen=True)
class Claim:
    """The tasks with which a node's Spark job holds its slots."""

    tasks: int = 1
    shape: TaskShape | None = None
    executor: ExecutorName | None = None  # None: any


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
    # By Spark's id: the task that started it, and the others of this epoch that check in.
    attempts: Mapping[str, WakeupAddress] = field(default_factory=dict)
    boot_began_at: float | None = None
    drain_request: DrainRequest | None = None  # one that its raylet has not answered
    ending: Ending | None = None
    unexplained: bool = False  # Ray removed it, and has yet to be asked why
    awaits_diagnosis: bool = False  # Spark may yet say why its executor went
    drained: bool = False  # its raylet has agreed to take no more work
    cleared: bool = False  # its host has said that nothing of it is left
    problems: tuple[str, ...] = ()
    spilled_bytes: int = 0
    spill_folder: str = ""
    wants_logs: bool = False
    log_tail: str = ""

    epoch: int = 0  # goes up whenever it gives up its slots, or its request for them
    job_epoch: int | None = None  # that of the job which Spark has for it
    job_cancelled: bool = False
    claim: Claim = Claim()  # of its latest job
    executor: ExecutorName | None = None
    slot_socket: str = ""  # where its agent takes new tasks; empty if it ends with its first
    slot: Slot = Slot.HOLDING
    slot_since: float = 0.0
    got_slots_at: float = 0.0
    got_epoch: int | None = None  # the last in which it had all its slots
    handover_seconds: float = 0.0  # from the last decision to leave or to return, until it had
    reason: Reason = Reason.IDLE
    cordon_order: int = 0
    open_until: float = float("-inf")  # its cordon is open until then, though it has no slots
    has_queue: bool = False  # while parked: tasks wait at its raylet
    parked_rashly: bool = False  # the last time, it was needed again at once
    failed_claims: tuple[str, ...] = ()  # in a row
    misses: int = 0  # in a row: a task that could not be sent to its executor ran on another
    times_short: int = 0  # in a row: it stopped waiting for the last of its slots
    may_ask_at: float = float("-inf")
    kept_by: str = ""  # what kept it from leaving, when it was last asked to
    kept_at: float = float("-inf")
    times_kept: int = 0  # in a row, by tasks that did not end

    @property
    def has_job(self) -> bool:
        return self.job_epoch is not None

    @property
    def is_parked(self) -> bool:
        return self.slot in WITHOUT_SLOTS and self.state is not State.STOPPING

    @property
    def share_of_its_slots(self) -> float:
        """That its tasks hold: more than all, with a speculative copy."""
        if self.slot in WITHOUT_SLOTS:
            return 0
        return max(bool(self.slot_socket), len(self.attempts) / self.claim.tasks)

    @property
    def owner(self) -> str | None:
        return next(iter(self.attempts), None)

    @property
    def may_boot(self) -> bool:
        return self.boot_began_at is not None

    @property
    def failed(self) -> bool:
        return self.ending is not None and self.ending.failed

    def has_returned_since(self, moment: float) -> bool:
        return self.cordon_order > 0 and self.got_slots_at > moment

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
