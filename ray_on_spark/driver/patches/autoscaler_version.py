"""Ray's memory, in this process, of which autoscaler its cluster has."""

from __future__ import annotations

import sys

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import SourceText

FRESH_AUTOSCALER_VERSION = OptionalFeature(
    "request_resources after a change of autoscaler in this process",
    SourceText("autoscaler/v2/utils.py", ("cached_is_autoscaler_v2",)),
)


def forget_autoscaler_version() -> None:
    """Ray keeps its first cluster's, and would send `request_resources` to the wrong one."""
    if utils := sys.modules.get("ray.autoscaler.v2.utils"):
        vars(utils)["cached_is_autoscaler_v2"] = None
