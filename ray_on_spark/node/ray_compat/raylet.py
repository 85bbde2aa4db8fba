"""Takes a raylet's CPUs and GPUs out of use, and names what holds them.

A reservation is the first half of a placement group's creation: prepared, and never committed. So
the GCS knows of no group, and no node's totals change.

Asks a raylet what runs on it, and the GCS what those things are called.

Whether a raylet has tasks in its own queue. Ray's demand leaves out those tied to one node.

How a raylet or the GCS is called over gRPC.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .features import OptionalFeature
from .interfaces import Behaviour, Either, Name, SourceText

# Raylets are never behind the proxy of the user's web traffic.
_OPTIONS = (("grpc.enable_http_proxy", 0),)


def channel_to(address: str) -> Any:
    import grpc

    if os.environ.get("RAY_USE_TLS", "").lower() not in ("1", "true"):
        return grpc.insecure_channel(address, _OPTIONS)
    files = (os.environ[f"RAY_TLS_{it}"] for it in ("CA_CERT", "SERVER_KEY", "SERVER_CERT"))
    keys = grpc.ssl_channel_credentials(*(Path(it).read_bytes() for it in files))
    return grpc.secure_channel(address, keys, _OPTIONS)


def credentials() -> list[tuple[str, str]]:
    token = os.environ.get("RAY_AUTH_TOKEN")
    return [("authorization", f"Bearer {token}")] if token else []


# How often the raylet writes its state. Ray's own is ten seconds.
VARIABLES = {"RAY_debug_dump_period_milliseconds": "1000"}
_A_QUEUE = re.compile(r"^(Dispatch|Grant) queue length: [1-9]", re.MULTILINE)


def has_queued_tasks(ray_logs: Path, since: float) -> bool:
    """By what it wrote after that time. If this cannot tell, the worker returns only later."""
    state = ray_logs / "debug_state.txt"
    with contextlib.suppress(OSError):
        if state.stat().st_mtime > since:
            return bool(_A_QUEUE.search(state.read_text(errors="replace")))
    return False


_PROCESS = "ray.core.generated.common_pb2:CoreWorkerStats"
_ACTOR = "ray.core.generated.gcs_pb2:ActorTableData"
INVENTORY = OptionalFeature(
    "the names of what keeps a worker",
    SourceText("core/generated/node_manager_pb2_grpc.py", ("GetNodeStats", "GetResourceLoad")),
    SourceText("core/generated/gcs_service_pb2_grpc.py", ("GetActorInfo", "GetPlacementGroup")),
    *(Name(f"{_PROCESS}.{it}") for it in ("actor_id", "num_running_tasks", "used_resources")),
    Name(f"{_ACTOR}.class_name"),
    Name(f"{_ACTOR}.function_descriptor.python_function_descriptor.module_name"),
)

_SECONDS_FOR_A_RAYLET = 3
_SECONDS_FOR_A_NAME = 1
# A gate's reservation is never committed, so it adds no such resource.
_OF_A_GROUP = re.compile(r"bundle_group_([0-9a-f]{36})")
_OUR_MODULES = "ray_on_spark."


@dataclass(frozen=True)
class Workload:
    actor_ids: list[bytes]
    group_ids: list[bytes]
    tasks: list[set[str]]  # the resources that each has


def workload_of(raylet_address: str) -> Workload:
    from ray.core.generated import node_manager_pb2 as messages
    from ray.core.generated import node_manager_pb2_grpc as services

    options = {"timeout": _SECONDS_FOR_A_RAYLET, "metadata": credentials()}
    with channel_to(raylet_address) as channel:
        raylet = services.NodeManagerServiceStub(channel)
        load = raylet.GetResourceLoad(messages.GetResourceLoadRequest(), **options)
        stats = raylet.GetNodeStats(messages.GetNodeStatsRequest(), **options)
    groups = filter(None, map(_OF_A_GROUP.fullmatch, load.resources.resources_total))
    found = Workload([], [bytes.fromhex(it[1]) for it in groups], [])
    for process in stats.core_workers_stats:
        if process.actor_id.strip(b"\xff"):
            found.actor_ids.append(process.actor_id)
        elif process.num_running_tasks:
            found.tasks.append(set(process.used_resources))
    return found


class Directory:
    def __init__(self, gcs_address: str) -> None:
        from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

        self._channel = channel_to(gcs_address)
        self._messages = gcs_service_pb2
        self._actors = gcs_service_pb2_grpc.ActorInfoGcsServiceStub(self._channel)
        self._groups = gcs_service_pb2_grpc.PlacementGroupInfoGcsServiceStub(self._channel)

    def class_of(self, actor_id: bytes) -> str | None:
        """None for an actor of this package."""
        request = self._messages.GetActorInfoRequest(actor_id=actor_id)
        actor = self._ask(self._actors.GetActorInfo, request).actor_table_data
        return None if is_ours(actor) else str(actor.class_name).rpartition("<locals>.")[2]

    def name_of(self, group_id: bytes) -> str:
        """Or the id of a placement group that has none."""
        request = self._messages.GetPlacementGroupRequest(placement_group_id=group_id)
        group = self._ask(self._groups.GetPlacementGroup, request).placement_group_table_data
        return str(group.name or group_id.hex())

    def _ask(self, method: Any, request: Any) -> Any:
        return method(request, timeout=_SECONDS_FOR_A_NAME, metadata=credentials())


def is_ours(actor: Any) -> bool:
    module = actor.function_descriptor.python_function_descriptor.module_name
    return bool(module.startswith(_OUR_MODULES))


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
