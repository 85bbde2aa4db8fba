"""Takes a raylet's CPUs and GPUs out of use, and names what holds them.

A reservation is the first half of a placement group's creation: prepared, and never committed. So
the GCS knows of no group, and no node's totals change.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .features import OptionalFeature
from .interfaces import Behaviour, Either, SourceText
from .inventory import is_ours
from .raylet_calls import channel_to, credentials

COMPUTE = ("CPU", "GPU")
_CALLS = "core/generated/node_manager_pb2_grpc.py"
RESERVATIONS = OptionalFeature(
    "parking, so only idle workers free their slots, by ending",
    SourceText(_CALLS, ("PrepareBundleResources", "GetNodeStats", "GetResourceLoad")),
    Either(
        SourceText(_CALLS, ("CancelResourceReserve",)),
        SourceText(_CALLS, ("RemovePlacementGroupBundles",)),
    ),
    SourceText("core/generated/common_pb2.py", ("unit_resources", "used_resources")),
    SourceText("core/generated/autoscaler_pb2.py", ("node_activity",)),
)
# Ray does not promise this. If a raylet came to check the amount, a failed check would end it.
CREDIT = OptionalFeature(
    "hand-overs by busy workers, which keep their slots until they run out of tasks",
    Behaviour("a reservation of a negative amount"),
)

_ID_BYTES = 18
_SECONDS_TO_LOOK = 3
_IN_A_GROUP = re.compile(r"(CPU|GPU)_group_([0-9a-f]{36})")
_ONLY_COMPUTE = re.compile(r"Resource: [CG]PU currently in use\.")


@dataclass(frozen=True)
class ComputeUsage:
    """What has CPUs or GPUs of a node. A task that waits in `ray.get` is among them."""

    tasks: Counter[str]  # amounts, as is `lasting`
    lasting: Counter[str]  # of actors and placement groups
    actor_ids: list[bytes]
    group_ids: list[bytes]
    is_draining: bool = False  # it then starts nothing, and refuses every reservation
    is_all_free: bool = False


class Raylet:
    """A call that changes it has no timeout: one that was given up on could still be made."""

    def __init__(self, address: str) -> None:
        from ray.core.generated import common_pb2, node_manager_pb2, node_manager_pb2_grpc

        self._channel = channel_to(address)
        self._stub = node_manager_pb2_grpc.NodeManagerServiceStub(self._channel)
        self._messages = node_manager_pb2
        self._bundle = common_pb2.Bundle

    def reservation(self, amounts: Mapping[str, float]) -> Any:
        """Not yet made. A negative amount adds to what is free, for as long as it stands."""
        bundle = self._bundle(unit_resources=amounts)
        bundle.bundle_id.placement_group_id = os.urandom(_ID_BYTES)
        return bundle

    def reserve(self, *reservations: Any) -> bool:
        """All or none, in this order, and with no task begun in between."""
        request = self._messages.PrepareBundleResourcesRequest(bundle_specs=reservations)
        return bool(self._call("PrepareBundleResources", request).success)

    def cancel(self, reservation: Any) -> None:
        """Safe to repeat, and for one that was never made."""
        if hasattr(self._stub, "CancelResourceReserve"):
            request = self._messages.CancelResourceReserveRequest(bundle_spec=reservation)
            self._call("CancelResourceReserve", request)
        else:
            request = self._messages.RemovePlacementGroupBundlesRequest(
                placement_group_id=reservation.bundle_id.placement_group_id,
                bundle_specs=[reservation],
            )
            self._call("RemovePlacementGroupBundles", request)

    def occupants(self) -> ComputeUsage:
        # First, so that a task which starts in between is among the workers.
        request = self._messages.GetResourceLoadRequest()
        state = self._call("GetResourceLoad", request, _SECONDS_TO_LOOK).resources
        totals, free = dict(state.resources_total), dict(state.resources_available)
        is_all_free = all(free.get(it, 0) >= totals.get(it, 0) for it in COMPUTE)
        found = ComputeUsage(Counter(), Counter(), [], [], state.is_draining, is_all_free)
        for name, amount in totals.items():
            if match := _IN_A_GROUP.fullmatch(name):
                found.lasting.update({match[1]: amount})
                found.group_ids.append(bytes.fromhex(match[2]))
        stats = self._call("GetNodeStats", self._messages.GetNodeStatsRequest(), _SECONDS_TO_LOOK)
        for worker in stats.core_workers_stats:
            amounts = {
                name: sum(slot.allocation for slot in it.resource_slots)
                for name, it in worker.used_resources.items()
                if name in COMPUTE
            }
            if amounts and worker.actor_id.strip(b"\xff"):
                found.lasting.update(amounts)
                found.actor_ids.append(worker.actor_id)
            else:
                found.tasks.update(amounts)
        return found

    def close(self) -> None:
        """Calls under way end with an error."""
        self._channel.close()

    def _call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        return getattr(self._stub, method)(request, timeout=timeout, metadata=credentials())


def names_of(occupants: ComputeUsage, gcs_address: str) -> list[str]:
    """Of its actors and placement groups, as the user knows them."""
    from ray.core.generated import gcs_service_pb2 as messages
    from ray.core.generated import gcs_service_pb2_grpc as services

    names = []
    options = {"timeout": _SECONDS_TO_LOOK, "metadata": credentials()}
    with channel_to(gcs_address) as channel:
        for actor_id in occupants.actor_ids:
            ask = services.ActorInfoGcsServiceStub(channel).GetActorInfo
            actor = ask(messages.GetActorInfoRequest(actor_id=actor_id), **options).actor_table_data
            known_as = repr(actor.name) if actor.name else f"pid {actor.pid}"
            kind = "of map_in_ray" if is_ours(actor) else actor.class_name
            names.append(f"actor {kind} ({known_as})")
        for group_id in set(occupants.group_ids):
            ask = services.PlacementGroupInfoGcsServiceStub(channel).GetPlacementGroup
            reply = ask(messages.GetPlacementGroupRequest(placement_group_id=group_id), **options)
            name = reply.placement_group_table_data.name
            names.append(f"placement group {repr(name) if name else group_id.hex()}")
    return sorted(names)


def is_only_compute(activity: Iterable[str]) -> bool:
    """Whether Ray gives no other reason why a node is not idle."""
    return all(_ONLY_COMPUTE.fullmatch(it) for it in activity)
