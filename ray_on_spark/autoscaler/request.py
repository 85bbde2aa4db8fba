"""A request for resources from a task, an actor or a bundle, and whether it fits on a node."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..config.units import format_size
from ..console.text import one_line
from ..sizing.plan import NodeShape

# The resources that a cordon reserves while a worker is without its Spark slots.
COMPUTE = ("CPU", "GPU")
# What a placement group, or a limit on actors per node, adds to the nodes that it lands on.
_SYNTHETIC = re.compile(r".+_group_(\d+_)?[0-9a-f]{36}|node:__internal_implicit_resource_.*")


def is_synthetic(resource: str) -> bool:
    """Whether Ray creates this resource itself, so that no worker group can declare it."""
    return bool(_SYNTHETIC.fullmatch(resource))


def format_amount(resource: str, amount: float) -> str:
    return format_size(amount) if resource.endswith("memory") else f"{amount:g}"


@dataclass(frozen=True)
class LabelRule:
    """One entry of a `label_selector`: the label must have one of `values`, or none if negated."""

    key: str
    values: tuple[str, ...]
    negated: bool

    def holds(self, labels: Mapping[str, str]) -> bool:
        return (labels.get(self.key) in self.values) != self.negated

    def selector(self) -> str:
        """As the user wrote it in `label_selector`."""
        choice = self.values[0] if len(self.values) == 1 else f"in({','.join(self.values)})"
        return "!" * self.negated + choice


@dataclass(frozen=True)
class Request:
    """The resources and labels that are needed together on one node. Equal requests hash alike."""

    resources: tuple[tuple[str, float], ...]
    rules: tuple[LabelRule, ...] = ()

    @classmethod
    def read(cls, plain: Mapping[str, Any]) -> Request:
        """Builds one from the dict that `gcs.plain_request` returns."""
        rules = (LabelRule(it["key"], tuple(it["values"]), it["negated"]) for it in plain["labels"])
        ordered = tuple(sorted(rules, key=lambda rule: rule.key))
        return cls(tuple(sorted(plain["resources"].items())), ordered)

    def copies_on(self, resources: Mapping[str, float], labels: Mapping[str, str]) -> float:
        """How many fit on an empty node: infinitely many, if the request needs nothing."""
        if not all(rule.holds(labels) for rule in self.rules):
            return 0
        return min(
            (
                math.floor(resources.get(name, 0) / amount + 1e-9)
                for name, amount in self.resources
                if amount > 0 and not is_synthetic(name)
            ),
            default=math.inf,
        )

    def copies_on_shape(self, shape: NodeShape) -> float:
        return self.copies_on(shape.ray_resources(), shape.labels)

    @property
    def needs_compute(self) -> bool:
        """Whether it takes a CPU or a GPU that no placement group has reserved for it."""
        return any(amount and name in COMPUTE for name, amount in self.resources)

    @property
    def in_placement_group(self) -> bool:
        return any("_group_" in name and is_synthetic(name) for name, _ in self.resources)

    def __str__(self) -> str:
        parts = [f"{name}: {format_amount(name, amount)}" for name, amount in self.resources]
        labels = ", ".join(f"{rule.key}={rule.selector()}" for rule in self.rules)
        return one_line("{" + ", ".join(parts) + "}" + (f" with labels {labels}" if labels else ""))
