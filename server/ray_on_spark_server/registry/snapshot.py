"""The registry as a value, for the policies and the status, which may not import `Registry`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ..nodes import Node
from .bounds import Bounds, Resize


@dataclass(frozen=True)
class Snapshot:
    """The whole registry at one moment. Nodes and resizes are oldest first."""

    nodes: tuple[Node, ...]
    history: tuple[Node, ...]
    bounds: Bounds
    resizes: tuple[Resize, ...]
    backoff_until: Mapping[str, float]  # by group: when it may next launch a node
