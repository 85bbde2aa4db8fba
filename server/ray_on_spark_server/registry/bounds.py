"""How many nodes each worker group may have, and how many fit on one executor."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

# The fractions of an executor's memory, cores and GPUs that one node takes.
Footprint = tuple[float, ...]


class Refused(Exception):
    """A call that cannot be granted. Nothing was changed."""


@dataclass(frozen=True)
class GroupLimits:
    max_nodes: int
    min_nodes: int = 0
    tasks: int = 1  # the number of Spark tasks that hold one node's slots
    footprint: Footprint = ()


@dataclass(frozen=True)
class Resize:
    """A change of bounds that the loop has not yet applied to the nodes."""

    group: str
    max_nodes: int
    force: bool
    asked_at: float


@dataclass(frozen=True)
class Bounds:
    groups: Mapping[str, GroupLimits]
    max_nodes: int | None = None  # a cap on the sum of the groups

    def name_of(self, group: str | None) -> str:
        """Checks the name. It may be left out if there is only one group."""
        if group is None and len(self.groups) == 1:
            [group] = self.groups
        if group is None or group not in self.groups:
            problem = f"There is no group {group!r}"
            if group is None:
                problem = "The cluster has several groups, so name one with group= or --group"
            raise Refused(f"{problem}. The groups: {', '.join(self.groups)}.")
        return group

    def check_room(self, group: str, present: int, more: int) -> None:
        if group not in self.groups:
            raise Refused(f"No worker group {group!r}. The groups: {', '.join(self.groups)}.")
        if present + more > (maximum := self.groups[group].max_nodes):
            raise Refused(
                f"Group {group!r} has {present} nodes; {more} more would pass its maximum of "
                f"{maximum}."
            )

    def resized(self, group: str, minimum: int | None, maximum: int | None) -> Bounds:
        """A bound that is left out moves only as far as the other bound forces it to."""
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


def fit_on_one_executor(footprints: Iterable[Footprint]) -> bool:
    return all(sum(it) <= 1 + 1e-9 for it in zip(*footprints, strict=True))
