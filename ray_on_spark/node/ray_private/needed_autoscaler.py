"""The script that runs Ray's autoscaler."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .needed_gcs import plain_request


def run_autoscaler(script: list[str], can_run: Callable[[dict[str, Any]], bool]) -> None:
    """Under v2, a request that `can_run` some day is left out of the infeasible ones."""
    if Path(script[0]).parent.name == "v2":
        from ray.autoscaler.v2 import autoscaler

        class Discerning(autoscaler.Autoscaler):
            def update_autoscaling_state(self) -> Any:
                if state := super().update_autoscaling_state():
                    reported = state.infeasible_resource_requests
                    kept = [it for it in reported if not can_run(plain_request(it, 1))]
                    state.ClearField("infeasible_resource_requests")
                    state.infeasible_resource_requests.extend(kept)
                    # A restarted autoscaler counts from zero, and the GCS drops older versions.
                    state.autoscaler_state_version = state.last_seen_cluster_resource_state_version
                return state

        vars(autoscaler)["Autoscaler"] = Discerning
    sys.argv = script
    runpy.run_path(script[0], run_name="__main__")
