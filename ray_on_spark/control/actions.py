"""What a policy can decide. Each is a value, which the loop then carries out."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from ray_on_spark_server.nodes import Cause, Claim, Ending, Node, Reason, TaskShape

from .state import GroupBounds, Timer


@dataclass(frozen=True)
class Hold:
    node: Node
    why: str


@dataclass(frozen=True)
class Submit:
    node: Node
    claim: Claim


@dataclass(frozen=True)
class Leave:
    """Closes a worker's cordon. It parks once nothing computes there, unless it refuses."""

    node: Node
    reason: Reason


@dataclass(frozen=True)
class Stay:
    node: Node
    kept_by: str = ""


@dataclass(frozen=True)
class Reclaim:
    """Asks Spark for a parked worker's slots."""

    node: Node
    claim: Claim


@dataclass(frozen=True)
class Withdraw:
    """Takes back what `Submit` or `Reclaim` asked for."""

    node: Node
    problem: str = ""
    pause: float = 0


@dataclass(frozen=True)
class PutFirst:
    ranks: Mapping[str, int]  # by job group


@dataclass(frozen=True)
class Drain:
    """With `only_if_idle` the raylet itself decides, so work that came a moment ago is safe."""

    node: Node
    cause: Cause
    only_if_idle: bool


@dataclass(frozen=True)
class Replace:
    """Adds a worker to the node's group, which Ray's autoscaler then adopts."""

    node: Node


@dataclass(frozen=True)
class Stop:
    node: Node
    ending: Ending


@dataclass(frozen=True)
class ExplainRemoval:
    """Gives its cause to a node that Ray removed."""

    node: Node
    ending: Ending


@dataclass(frozen=True)
class ConcludeDiagnosis:
    """Ends the inquest into a node's failure."""

    node: Node
    ending: Ending


@dataclass(frozen=True)
class CancelJob:
    node: Node


@dataclass(frozen=True)
class Abandon:
    """Ends a node whose job Spark does not end, or whose agent does not answer."""

    node: Node


@dataclass(frozen=True)
class ResizesApplied:
    count: int


@dataclass(frozen=True)
class PublishBounds:
    """Hands bounds to Ray's autoscaler."""

    bounds: GroupBounds


@dataclass(frozen=True)
class WatchRay:
    """Has Ray read this often, until the next pass."""

    seconds: float


@dataclass(frozen=True)
class ReleaseUnusedExecutors:
    but: frozenset[str]


@dataclass(frozen=True)
class KeepBacklog:
    """Has so many empty tasks of that shape wait in Spark's queue, until the next pass."""

    shape: TaskShape | None
    tasks: int


@dataclass(frozen=True)
class AskAboutExecutors:
    pass


@dataclass(frozen=True)
class ReadRayNow:
    pass


@dataclass(frozen=True)
class AskRayAboutDeath:
    node: Node


@dataclass(frozen=True)
class AskSparkAboutTask:
    node: Node


@dataclass(frozen=True)
class AskAboutUserActivity:
    pass


@dataclass(frozen=True)
class KeepTimer:
    """Starts a timer, or keeps it running. It is reset by the first pass that does not keep it."""

    timer: Timer
    subject: Hashable = None  # the node or group that it is about, as `Timer` specifies


@dataclass(frozen=True)
class RecordEvent:
    kind: str
    message: str


@dataclass(frozen=True)
class CloseCluster:
    why: str
    failed: bool


Action = (
    Hold
    | Submit
    | Leave
    | Stay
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
