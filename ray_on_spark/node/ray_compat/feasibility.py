"""Keeps autoscaler v2 from calling a request infeasible that only waits for a worker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .features import Extra
from .gcs import plain_request
from .interfaces import Name, Wording

_STATE = "ray.core.generated.autoscaler_pb2:AutoscalingState"
FEASIBILITY = Extra(
    "a filter on Ray's false warnings of infeasible tasks",
    Wording("autoscaler/v2/autoscaler.py", ("class Autoscaler:", "def update_autoscaling_state(")),
    Name(f"{_STATE}.infeasible_resource_requests"),
    Name(f"{_STATE}.autoscaler_state_version"),
    Name(f"{_STATE}.last_seen_cluster_resource_state_version"),
)


def report_only_the_infeasible(can_run: Callable[[dict[str, Any]], bool]) -> None:
    def correct(state: Any) -> None:
        reported = state.infeasible_resource_requests
        kept = [it for it in reported if not can_run(plain_request(it, 1))]
        state.ClearField("infeasible_resource_requests")
        state.infeasible_resource_requests.extend(kept)
        # A restarted autoscaler counts from zero, and the GCS drops older versions.
        state.autoscaler_state_version = state.last_seen_cluster_resource_state_version

    if not FEASIBILITY.is_available():
        return
    from ray.autoscaler.v2 import autoscaler

    class Discerning(autoscaler.Autoscaler):
        def update_autoscaling_state(self, *args: Any, **kwargs: Any) -> Any:
            if state := super().update_autoscaling_state(*args, **kwargs):
                with FEASIBILITY.attempt():
                    correct(state)
            return state

    vars(autoscaler)["Autoscaler"] = Discerning
