"""Asks a raylet what runs on it, and the GCS what those things are called."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from .features import OptionalFeature
from .interfaces import Name, SourceText
from .raylet_calls import channel_to, credentials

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
