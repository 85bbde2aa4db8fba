"""The record of a Ray worker node: its states, its hold on Spark's slots, and how it can end.

Every type here is an immutable value. Times are from the driver's monotonic clock.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

# An executor's host and id. Compare only the ids, because Spark may spell an IPv6 host in
# another way than a task does.
ExecutorName = tuple[str, str]
LOCAL_EXECUTOR = ("localhost", "driver")
# Where a Spark task or a node agent listens for the datagram that makes it check in at once.
WakeupAddress = tuple[str, int]

_NEVER = float("-inf")


class _Text(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class State(_Text):
    """Where a node is in its life. Parking is no state: a parked worker is still running."""

    HELD = "held"  # Ray's autoscaler knows it, but it has no Spark job yet
    QUEUED = "queued"  # its Spark job waits for a slot
    STARTING = "starting"  # its task has checked in, and its raylet has not yet joined
    RUNNING = "running"  # its raylet has joined the cluster
    DRAINING = "draining"  # its raylet takes no new work, and exits when it has none left
    STOPPING = "stopping"  # it must end, but its job, its processes or its cause are outstanding
    ENDED = "ended"  # it is only in the history


TRANSITIONS: dict[State, set[State]] = {
    State.HELD: {
        State.QUEUED,  # the loop submits its Spark job
        State.STOPPING,  # it is stopped while a job that was withdrawn is still in Spark
        State.ENDED,  # it is stopped, and has no job to wait for
    },
    State.QUEUED: {
        State.HELD,  # its request for slots is withdrawn, or all of Spark's jobs are cancelled
        State.STARTING,  # its first task checks in
        State.STOPPING,  # it is no longer wanted, its job fails, or its task never checks in
    },
    State.STARTING: {
        State.HELD,  # as from QUEUED, or a task ran on the wrong executor; only before the boot
        State.RUNNING,  # its agent checks in with the id of its raylet
        State.STOPPING,  # it is no longer wanted, its boot fails, or it falls silent
    },
    State.RUNNING: {
        State.DRAINING,  # the loop drains it, or its raylet agrees to a drain "only if idle"
        State.STOPPING,  # Ray removes it, it fails, or it is stopped by force
    },
    State.DRAINING: {
        State.STOPPING,  # its raylet has exited, it fails, or it is stopped by force
    },
    State.STOPPING: {
        State.ENDED,  # its job has ended and its cause is known, or the loop stops waiting
    },
    State.ENDED: set(),
}

WAITING = (State.HELD, State.QUEUED)
JOINED = (State.RUNNING, State.DRAINING)
# The nodes that Ray's autoscaler is shown, and that count towards a group's maximum. Draining
# nodes are left out, so that a lower maximum cannot make Ray stop them by force.
LISTED = (*WAITING, State.STARTING, State.RUNNING)


class Slot(_Text):
    """Whether a worker has its Spark slots.

    Unless it is HOLDING, the worker is cordoned: the head has reserved its CPUs and GPUs, so
    that Ray starts no work there that needs them, except as far as an `Opening` allows. Its actors
    and placement groups stay.
    """

    HOLDING = "holding"  # it has its slots, or has not yet started
    LEAVING = "leaving"  # it keeps its slots until it computes no more, or Spark has waited long
    PARKED = "parked"  # Spark has its slots, and it keeps its objects and idle processes
    RETURNING = "returning"  # it is still parked, and has asked Spark for its slots


SLOT_TRANSITIONS: dict[Slot, set[Slot]] = {
    Slot.HOLDING: {
        Slot.LEAVING,  # the loop wants its slots for Spark
        Slot.PARKED,  # its Spark task was killed, or only served to start it on a full executor
    },
    Slot.LEAVING: {
        Slot.HOLDING,  # its work cannot be waited for, or the loop no longer wants its slots
        Slot.LEAVING,  # it was asked to leave if idle, and must now leave after its tasks
        Slot.PARKED,  # it computes no more, Spark has waited too long, or its task was killed
    },
    Slot.PARKED: {
        Slot.RETURNING,  # the loop submits a new Spark job for it
    },
    Slot.RETURNING: {
        Slot.HOLDING,  # all the tasks of that job have reached its agent
        Slot.PARKED,  # the request is withdrawn, or its job fails or runs on another executor
    },
}
WITHOUT_SLOTS = (Slot.PARKED, Slot.RETURNING)


class Reason(_Text):
    """Why a worker gives up its slots. The status and the events show the text."""

    IDLE = "it computed nothing, and Spark had tasks waiting"
    SHARE = "both engines have work, and Ray had more than its share"
    LOST = "its Spark task was cancelled or killed"
    NEW = "it started on an executor that had no free slot"


class Cause(_Text):
    """Why a node ended. The status and the events show the text."""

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
# Ray does not tell its node provider why it removes a node, so one of these is assumed at first.
GUESSES = frozenset({Cause.GROUP_MAXIMUM, Cause.CLUSTER_MAXIMUM, Cause.NO_DEMAND, Cause.OUTDATED})


@dataclass(frozen=True)
class Ending:
    """How a node ended. Only the node's own report of a failure has a `log_tail`."""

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


@dataclass(frozen=True)
class Claim:
    """A node's request for slots: the tasks that its Spark job runs, only to occupy them.

    A wide worker, which has more CPUs than one of Spark's tasks, claims either one task of its
    own shape, or several tasks of the default shape on one executor.
    """

    tasks: int = 1
    shape: TaskShape | None = None  # None: the application's default
    executor: ExecutorName | None = None  # None: any executor


@dataclass(frozen=True)
class NodeJob:
    """The Spark job that was last submitted for a node."""

    claim: Claim = Claim()
    epoch: int | None = None  # the node's epoch when it was submitted; None once it has ended
    cancelled: bool = False  # by the loop


@dataclass(frozen=True)
class DrainRequest:
    cause: Cause
    only_if_idle: bool
    asked_at: float


@dataclass(frozen=True)
class Heartbeat:
    """What a node said when it last checked in."""

    at: float | None = None  # None before the first check-in
    interval: float = 0.0  # the next check-in is due within this many seconds
    problems: tuple[str, ...] = ()
    spilled_bytes: int = 0
    spill_folder: str = ""


@dataclass(frozen=True)
class Opening:
    """What a worker may use for new work, although it is cordoned."""

    cpus: int
    gpus: bool = False


@dataclass(frozen=True)
class CordonReport:
    """What the head has found on a cordoned worker, besides its cordon."""

    has_tasks: bool  # some run that are neither in a placement group nor blocked in `ray.get`
    has_gpus: bool  # a task, an actor or a placement group has some of them


@dataclass(frozen=True)
class Sharing:
    """How one worker shares its slots with Spark. Each method returns the state after a change."""

    slot: Slot = Slot.HOLDING
    since: float = 0.0  # when `slot` was last set
    # Where the node agent accepts new Spark tasks. Empty if the worker ends with its first task.
    socket: str = ""
    got_slots_at: float = 0.0
    got_epoch: int | None = None  # the last epoch in which it had all its slots
    handover_seconds: float = 0.0  # how long it last took to leave or to return

    # Giving the slots up
    reason: Reason = Reason.IDLE
    cordon_order: int = 0  # counts the orders to cordon it, so that a late answer is recognised
    cordon: CordonReport | None = None  # None until the head has answered that order
    kept_by: str = ""  # the actors and placement groups that its last cordon found, in words
    kept_at: float = _NEVER  # when it last stayed because of its work
    task_seen_at: float = _NEVER  # when a cordon was last lifted over a running task

    # Ray cannot tell whether an actor computes, so on request the node agent watches the CPU time.
    is_watched: bool = False
    is_busy: bool | None = None  # None until it has been measured

    # While it is parked
    has_queue: bool = False  # Ray tasks wait at its raylet
    opening: Opening | None = None
    parked_too_soon: bool = False  # the last time that it parked, it was needed again at once

    # Asking for slots. The counts start again whenever it has returned.
    may_ask_at: float = _NEVER
    failed_claims: tuple[str, ...] = ()  # why each claim failed
    misses: int = 0  # tasks that could not be sent to its executor, and ran on another
    times_short: int = 0  # how often it gave up waiting for the last of its slots

    def leaving(self, now: float, reason: Reason) -> Sharing:
        return self._moved(Slot.LEAVING, now, reason=reason, **self._new_order())

    def staying(self, now: float, is_kept: bool) -> Sharing:
        """The handover is called off. `is_kept` says that this is because of the worker's work."""
        kept_at = now if is_kept else self.kept_at
        return self._moved(Slot.HOLDING, now, kept_at=kept_at, **self._lifted_cordon(now))

    def parked(self, now: float, reason: Reason) -> Sharing:
        """Its cordon is in place."""
        return self._parked(now, reason=reason, handover_seconds=now - self.since)

    def lost(self, now: float, reason: Reason = Reason.LOST) -> Sharing:
        """Its slots have gone before any cordon was in place."""
        return self._parked(now, reason=reason, **self._new_order())

    def returning(self, now: float, too_soon_within: float) -> Sharing:
        too_soon = self.reason is Reason.IDLE and now - self.since < too_soon_within
        return self._moved(Slot.RETURNING, now, parked_too_soon=too_soon)

    def withdrawn(self, now: float, problem: str) -> Sharing:
        """Its request for slots was taken back. With a `problem`, that is a failed claim."""
        failed = (*self.failed_claims, problem) if problem else self.failed_claims
        return self._parked(now, failed_claims=failed)

    def returned(self, now: float, epoch: int) -> Sharing:
        return self._moved(
            Slot.HOLDING,
            now,
            got_slots_at=now,
            got_epoch=epoch,
            handover_seconds=now - self.since,
            has_queue=False,
            failed_claims=(),
            misses=0,
            times_short=0,
            **self._lifted_cordon(now),
        )

    def has_returned_since(self, moment: float) -> bool:
        return self.cordon_order > 0 and self.got_slots_at > moment

    def _lifted_cordon(self, now: float) -> dict[str, Any]:
        seen_at = now if self.cordon and self.cordon.has_tasks else self.task_seen_at
        return {"cordon": None, "opening": None, "task_seen_at": seen_at}

    def _new_order(self) -> dict[str, Any]:
        return {"cordon_order": self.cordon_order + 1, "cordon": None}

    def _parked(self, now: float, **changes: Any) -> Sharing:
        return self._moved(Slot.PARKED, now, has_queue=False, **changes)

    def _moved(self, slot: Slot, now: float, **changes: Any) -> Sharing:
        if slot not in SLOT_TRANSITIONS[self.slot]:
            raise AssertionError(f"A worker cannot go from {self.slot} to {slot}")
        return replace(self, slot=slot, since=now, **changes)


@dataclass(frozen=True)
class Node:
    """One Ray worker, from the request for it until it has ended.

    A node gets its slots through a Spark job, and has at most one job at a time. An *attempt* is
    one run of one of that job's tasks. The first attempt to check in is the node's *owner*: it
    starts the node agent, which goes on checking in under that attempt's id. Other attempts only
    occupy slots.

    The node's *epoch* goes up whenever it gives up its slots or its request for them. Each job
    belongs to one epoch, and its tasks exit when they hear of a later one.
    """

    node_id: str
    group: str
    spark_job_group_id: str
    created_at: float
    state_since: float
    state: State = State.HELD
    held_because: str = ""

    # Its Spark job and slots
    epoch: int = 0
    job: NodeJob = NodeJob()
    # By Spark's task attempt id: the owner first, then this epoch's others that have checked in.
    attempts: Mapping[str, WakeupAddress] = field(default_factory=dict)
    sharing: Sharing = Sharing()

    # Where it runs, and what it reports
    host: str | None = None
    host_cores: int = 1
    executor: ExecutorName | None = None
    boot_began_at: float | None = None
    ray_node_id: str | None = None
    heartbeat: Heartbeat = Heartbeat()
    wants_logs: bool = False  # its next check-in is to bring a new `log_tail`
    log_tail: str = ""

    # Its end
    drain_request: DrainRequest | None = None  # one that its raylet has not answered
    drained: bool = False  # its raylet has agreed to take no more work
    ending: Ending | None = None
    unexplained: bool = False  # Ray removed it, and has not yet been asked why
    awaits_diagnosis: bool = False  # Spark may yet say why its executor went away
    cleared: bool = False  # it has reported that its processes and files are gone

    @property
    def slot(self) -> Slot:
        return self.sharing.slot

    @property
    def has_job(self) -> bool:
        return self.job.epoch is not None

    @property
    def is_parked(self) -> bool:
        """Also true while it is returning."""
        return self.sharing.slot in WITHOUT_SLOTS and self.state is not State.STOPPING

    @property
    def share_of_its_slots(self) -> float:
        """The fraction of its slots that its tasks hold. A speculative copy takes it above 1."""
        if self.sharing.slot in WITHOUT_SLOTS:
            return 0
        return max(bool(self.sharing.socket), len(self.attempts) / self.job.claim.tasks)

    @property
    def owner(self) -> str | None:
        return next(iter(self.attempts), None)

    @property
    def may_boot(self) -> bool:
        """Whether its owner has been allowed to start Ray. It stays true from then on."""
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
        """A copy with those changes. It is several times faster than `dataclasses.replace`."""
        copy = object.__new__(Node)
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def with_sharing(self, **changes: Any) -> Node:
        return self.but(sharing=replace(self.sharing, **changes))
