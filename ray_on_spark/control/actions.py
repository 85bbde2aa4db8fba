"""What a policy can decide. Each is a value, which the loop then carries out."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from ray_on_spark_server.nodes import Cause, Ending, Node

from .picture import GroupBounds


@dataclass(frozen=True)
class Hold:
    node: Node
    why: str


@dataclass(frozen=True)
class Submit:
    node: Node


@dataclass(frozen=True)
class Drain:
    """With `only_if_idle` the raylet itself decides, so work that came a moment ago is safe."""

    node: Node
    cause: Cause
    only_if_idle: bool


@dataclass(frozen=True)
class Stop:
    node: Node
    ending: Ending


@dataclass(frozen=True)
class Explain:
    """Gives its cause to a node that Ray removed."""

    node: Node
    ending: Ending


@dataclass(frozen=True)
class CancelJob:
    node: Node


@dataclass(frozen=True)
class Abandon:
    """Ends a node whose job Spark does not end."""

    node: Node


@dataclass(frozen=True)
class ResizesApplied:
    count: int


@dataclass(frozen=True)
class Publish:
    """Hands bounds to Ray's autoscaler."""

    bounds: GroupBounds


@dataclass(frozen=True)
class SetLending:
    lending: bool


@dataclass(frozen=True)
class ReleaseUnusedExecutors:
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
class Standing:
    """Notes that a condition holds. Later pictures say for how long it has, without a break."""

    condition: Hashable


@dataclass(frozen=True)
class Tell:
    kind: str
    message: str


@dataclass(frozen=True)
class CloseCluster:
    why: str
    failed: bool


Action = (
    Hold
    | Submit
    | Drain
    | Stop
    | Explain
    | CancelJob
    | Abandon
    | ResizesApplied
    | Publish
    | SetLending
    | ReleaseUnusedExecutors
    | ReadRayNow
    | AskRayAboutDeath
    | AskSparkAboutTask
    | AskAboutUserActivity
    | Standing
    | Tell
    | CloseCluster
)
