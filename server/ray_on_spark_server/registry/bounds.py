"""How many nodes each group may have."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# The fractions of an executor's memory, cores and GPUs that one node takes.
Footprint = tuple[float, ...]


def fit_on_one_executor(footprints: Iterable[Footprint]) -> bool:
    return all(sum(it) <= 1 + 1e-9 for it in zip(*footprints, strict=True))


class Refused(Exception):
    """A call that cannot be granted. Nothing was changed."""


@dataclass(frozen=True)
class GroupLimits:
    max_nodes: int
    min_nodes: int = 0
    tasks: int = 1  # Spark tasks that hold one node's slots
    footprint: Footprint = ()


@dataclass(frozen=True)
class Resize:
    """A wish that the nodes have yet to be brought in line with."""

    group: str
    max_nodes: int
    force: bool
    asked_at: float


@dataclass(frozen=True)
class Bounds:
    groups: Mapping[str, GroupLimits]
    max_nodes: int | None = None  # a cap on the sum of the groups

    def name_of(self, group: str | None) -> str:
        """The only group needs no name."""
        if group is None and len(self.groups) == 1:
            [group] = self.groups
        if group is None or group not in self.groups:
            problem = "Pass group=" if group is None else f"There is no group {group!r}"
            raise Refused(f"{problem}. The groups: {', '.join(self.groups)}.")
        return group

    def resized(self, group: str, minimum: int | None, maximum: int | None) -> Bounds:
        """A bound that is left out moves only if it must."""
        old = self.groups[group]
        if maximum is None:
            maximum = max(old.max_nodes, minimum or 0)
        if minimum is None:
            minimum = min(old.min_nodes, maximum)
        new = dataclasses.replace(old, min_nodes=minimum, max_nodes=maximum)
        groups = {**self.groups, group: new}
        least = sum(it.min_nodes for it in groups.values())
        if self.max_nodes is not None and least > self.max_nodes:
            raise Refused(
                f"That makes {least} workers in all groups, above the cluster's "
                f"max_workers={self.max_nodes}. Shrink another group first."
            )
        return Bounds(groups, self.max_nodes)
