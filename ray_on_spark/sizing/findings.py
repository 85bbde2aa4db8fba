"""Spark 4.2 on Kubernetes, once a pod was killed for memory, gives each new executor one slot.

A worker that is wider than a task would then wait for ever.

What is wrong with a plan, and the Spark settings that cure it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..config.units import GIB, MIB
from ..errors import ConfigError
from .grant import Grant
from .plan import GroupPlan
from .spark_conf import is_on


@dataclass(frozen=True)
class Finding:
    problem: str
    cure: Mapping[str, int | str] = field(default_factory=dict)  # a number is a least size
    is_fatal: bool = False


def warnings_from(findings: Sequence[Finding]) -> list[str]:
    """Raises for a fatal one. All that settings cure is told as one, so that one paste will do."""
    curable = [it for it in findings if it.cure or it.is_fatal]
    lines = list(dict.fromkeys(it.problem for it in curable))
    cures = sorted((item for it in curable for item in it.cure.items()), key=_in_order)
    if settings := dict(cures):
        lines.append("Start the application with:")
        lines += (f"  --conf {key}={_as_setting(value)}" for key, value in settings.items())
    if any(it.is_fatal for it in findings):
        raise ConfigError("\n".join(lines))
    others = [it.problem for it in findings if not it.cure]
    return ["\n".join(lines), *others] if lines else others


def _in_order(cure: tuple[str, int | str]) -> tuple[str, int]:
    """The largest of a setting's sizes comes last, and so stands."""
    key, value = cure
    return key, value if isinstance(value, int) else 0


def _as_setting(value: int | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value // MIB}m" if value % GIB else f"{value // GIB}g"


_SETTING = "spark.kubernetes.allocation.recoveryMode.enabled"


def is_in_force(grant: Grant) -> bool:
    """By the user's setting, or since a kill."""
    return grant.manager == "kubernetes" and is_on(grant.conf, _SETTING)


def findings(grant: Grant, groups: Iterable[GroupPlan]) -> list[Finding]:
    problem = (
        "Spark is in recovery mode, where each new executor has one task's cores, so a wider "
        "worker cannot start on one. Use narrower workers, or turn that off."
    )
    is_harmful = is_in_force(grant) and _are_wide(grant, groups)
    return [Finding(problem, {_SETTING: "false"})] if is_harmful else []


def settings_against(grant: Grant, groups: Iterable[GroupPlan]) -> dict[str, str]:
    """Spark turns it on only where it is not set."""
    is_undecided = grant.manager == "kubernetes" and _SETTING not in grant.conf
    return {_SETTING: "false"} if is_undecided and _are_wide(grant, groups) else {}


def _are_wide(grant: Grant, groups: Iterable[GroupPlan]) -> bool:
    return any(it.shape.cpus > math.ceil(grant.task_cpus) for it in groups)
