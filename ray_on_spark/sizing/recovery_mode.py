"""Keeps Spark's recovery mode from blocking workers that are wider than one task.

From Spark 4.2 on Kubernetes, once a pod was killed for memory, each new executor gets only one
task's cores. A wider worker would then wait for ever.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from .findings import Finding
from .grant import Grant
from .plan import GroupPlan
from .spark_conf import is_on

_SETTING = "spark.kubernetes.allocation.recoveryMode.enabled"


def is_in_force(grant: Grant) -> bool:
    """Whether recovery mode is on, because the user set it or because a pod was killed."""
    return grant.manager == "kubernetes" and is_on(grant.conf, _SETTING)


def findings(grant: Grant, groups: Iterable[GroupPlan]) -> list[Finding]:
    problem = (
        "Spark is in recovery mode, where each new executor has one task's cores, so a wider "
        "worker cannot start on one. Use narrower workers, or turn that off."
    )
    is_harmful = is_in_force(grant) and _are_wide(grant, groups)
    return [Finding(problem, {_SETTING: "false"})] if is_harmful else []


def settings_against(grant: Grant, groups: Iterable[GroupPlan]) -> dict[str, str]:
    """The setting that keeps recovery mode off. Spark turns it on only while it is unset."""
    is_undecided = grant.manager == "kubernetes" and _SETTING not in grant.conf
    return {_SETTING: "false"} if is_undecided and _are_wide(grant, groups) else {}


def _are_wide(grant: Grant, groups: Iterable[GroupPlan]) -> bool:
    return any(it.shape.cpus > math.ceil(grant.task_cpus) for it in groups)
