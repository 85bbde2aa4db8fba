"""Ray's pending demand, as the status lists it."""

from __future__ import annotations

from ..control.explanations import DemandExplainer, Explanation
from ..control.load import Requests
from ..control.state import Picture
from .status import Bundle, Demand


def pending_demand(picture: Picture) -> tuple[list[Demand], list[Demand], list[Demand]]:
    """Tasks and actors, placement groups, and constraints."""
    if (load := picture.ray_load) is None:
        return [], [], []
    explainer = DemandExplainer(picture, load)
    return (
        [
            _demand(f"task or actor {request}", {request: n}, explainer.pending({request: n}))
            for request, n in load.requests.items()
        ],
        [
            _demand(
                f"bundle {' or '.join(map(str, it.bundles))} of a {it.strategy} placement group",
                it.bundles,
                explainer.pending(it.needs()),
                it.strategy,
            )
            for it in load.placement_groups
        ],
        [
            _demand(f"request_resources {request}", {request: n}, explainer.constraint(request, n))
            for request, n in load.constraints.items()
        ],
    )


def _demand(text: str, requests: Requests, why: Explanation, strategy: str | None = None) -> Demand:
    bundles = [
        Bundle(dict(request.resources), {it.key: it.selector() for it in request.rules}, count)
        for request, count in requests.items()
    ]
    return Demand(text, bundles, why.verdict, why.reason, strategy)
