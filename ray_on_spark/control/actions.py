"""What a policy can decide. An action is a plain value, which `Loop` carries out."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ray_on_spark_server.nodes import Cause, Claim, Ending, Node, Opening, Reason, TaskShape

from .state import GroupBounds, Timer


@dataclass(frozen=True)
class Hold:
    """Records why a held node cannot have its Spark job yet."""

    node: Node
    why: str


@dataclass(frozen=True)
class Submit:
    """Submits a held node's Spark job."""

    node: Node
    claim: Claim


@dataclass(frozen=True)
class Leave:
    """Cordons a worker. It parks by itself once nothing holds a CPU or a GPU there."""

    node: Node
    reason: Reason


@dataclass(frozen=True)
class Stay:
    """Takes back `Leave`. `is_kept` says that this is because of the worker's work."""

    node: Node
    is_kept: bool = False


@dataclass(frozen=True)
class Park:
    """Gives Spark the slots of a leaving or booting worker, whatever is running there."""

    node: Node
    reason: Reason


@dataclass(frozen=True)
class Open:
    """Lets a cordoned worker start some work all the same. None ends that."""

    node: Node
    opening: Opening | None


@dataclass(frozen=True)
class AddCores:
    """Lets Spark use so many more cores on that executor than it has, until the next pass."""

    executor_id: str
    cores: int


@dataclass(frozen=True)
class WatchCpu:
    """Starts or ends the node agent's reports for `Sharing.is_busy`."""

    node: Node
    is_watched: bool


@dataclass(frozen=True)
class Reclaim:
    """Asks Spark for a parked worker's slots."""

    node: Node
    claim: Claim


@dataclass(frozen=True)
class Withdraw:
    """Takes back `Submit` or `Reclaim`. `Registry.withdraw` explains the fields."""

    node: Node
    problem: str = ""
    pause: float = 0


@dataclass(frozen=True)
class PutFirst:
    """Moves some jobs ahead of the user's in Spark's queue, the lowest rank furthest."""

    ranks: Mapping[str, int]  # by job group or tag


@dataclass(frozen=True)
class Drain:
    """Drains a raylet. With `only_if_idle` it may refuse, so work that has just arrived is safe."""

    node: Node
    cause: Cause
    only_if_idle: bool


@dataclass(frozen=True)
class Replace:
    """Adds a worker to the node's group, which Ray's autoscaler then adopts."""

    node: Node


@dataclass(frozen=True)
class Stop:
    """Ends a node now, whatever it is running."""

    node: Node
    ending: Ending


@dataclass(frozen=True)
class ExplainRemoval:
    """Gives its cause to a node that Ray has removed."""

    node: Node
    ending: Ending


@dataclass(frozen=True)
class ConcludeDiagnosis:
    """Gives its final cause to a failed node that waited for Spark's account."""

    node: Node
    ending: Ending


@dataclass(frozen=True)
class CancelJob:
    """Cancels a node's Spark job."""

    node: Node


@dataclass(frozen=True)
class Abandon:
    """Stops waiting for a node whose job Spark does not end, or whose agent does not answer."""

    node: Node


@dataclass(frozen=True)
class ResizesApplied:
    """Removes the oldest resizes from the registry."""

    count: int


@dataclass(frozen=True)
class PublishBounds:
    """Writes the bounds into the config file of Ray's autoscaler."""

    bounds: GroupBounds


@dataclass(frozen=True)
class WatchRay:
    """Has Ray's load read at this interval, until the next pass."""

    seconds: float


@dataclass(frozen=True)
class ReleaseUnusedExecutors:
    """Has dynamic allocation release its idle default executors now, except for these ids."""

    but: frozenset[str]


@dataclass(frozen=True)
class KeepBacklog:
    """Keeps so many empty tasks of that shape in Spark's queue, until the next pass."""

    shape: TaskShape | None
    tasks: int


@dataclass(frozen=True)
class AskAboutExecutors:
    """The answer appears in `SparkView.executors`."""


@dataclass(frozen=True)
class ReadRayNow:
    """Has Ray's load read without waiting for the interval."""


@dataclass(frozen=True)
class AskRayAboutDeath:
    """The answer appears in `RayView.deaths`."""

    node: Node


@dataclass(frozen=True)
class AskSparkAboutTask:
    """Asks whether the node's task or executor has failed, for `SparkView.task_failures`."""

    node: Node


@dataclass(frozen=True)
class AskAboutUserActivity:
    """The answer appears in `SparkView.seconds_since_user_activity`."""


@dataclass(frozen=True)
class KeepTimer:
    """Starts a timer, or keeps it running. It is reset by the first pass that does not keep it."""

    timer: Timer
    subject: Hashable = None  # the node or group that it is about, as `Timer` specifies


@dataclass(frozen=True)
class RecordEvent:
    """Adds an event to the cluster's log. Some kinds also reach the user as a warning."""

    kind: str
    message: str


@dataclass(frozen=True)
class CloseCluster:
    """Closes the cluster in the background."""

    why: str
    failed: bool


Action = (
    Hold
    | Submit
    | Leave
    | Stay
    | Park
    | Open
    | AddCores
    | WatchCpu
    | Reclaim
    | Withdraw
    | PutFirst
    | Drain
    | Replace
    | Stop
    | ExplainRemoval
    | ConcludeDiagnosis
    | CancelJob
    | Abandon
    | ResizesApplied
    | PublishBounds
    | WatchRay
    | AskAboutExecutors
    | ReleaseUnusedExecutors
    | KeepBacklog
    | ReadRayNow
    | AskRayAboutDeath
    | AskSparkAboutTask
    | AskAboutUserActivity
    | KeepTimer
    | RecordEvent
    | CloseCluster
)
