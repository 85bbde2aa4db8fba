"""Reads nodes and demand from the GCS, and drains nodes.

As of Ray 2.61, no public API does either without `ray.init()` or the dashboard.
"""

from __future__ import annotations

import json
from typing import Any

from ..spec import join_address
from .features import require
from .interfaces import Name

_RPC_SECONDS = 5
_MESSAGES = "ray.core.generated.autoscaler_pb2"
_STATE = f"{_MESSAGES}:GetClusterResourceStateReply.cluster_resource_state"
_REQUEST = f"{_STATE}.pending_resource_requests"
_GANG = f"{_STATE}.pending_gang_resource_requests"
_INFO = "ray.core.generated.gcs_pb2:GcsNodeInfo"
_NODE_FIELDS = ("node_id", "status", "total_resources", "available_resources", "idle_duration_ms")
_INFO_FIELDS = (
    "instance_id",
    "state",
    "DEAD",
    "death_info.reason",
    "death_info.reason_message",
    "node_id",
    "node_manager_address",
    "node_manager_port",
)
_LABELS_SINCE = (2, 49)
INTERFACES = (
    Name("ray._raylet:GcsClient"),
    Name(f"{_MESSAGES}:NodeStatus.DEAD"),
    Name(f"{_MESSAGES}:DrainNodeReason.DRAIN_NODE_REASON_IDLE_TERMINATION"),
    Name(f"{_MESSAGES}:DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION"),
    *(Name(f"{_STATE}.node_states.{it}") for it in _NODE_FIELDS),
    *(Name(f"{_INFO}.{it}") for it in _INFO_FIELDS),
    Name(f"{_REQUEST}.count"),
    Name(f"{_REQUEST}.request.resources_bundle"),
    Name(f"{_GANG}.details"),
    Name(f"{_GANG}.requests"),
    Name(f"{_STATE}.cluster_resource_constraints"),
    Name(f"{_STATE}.cluster_resource_constraints.resource_requests", since=_LABELS_SINCE),
    Name(f"{_STATE}.node_states.labels", since=_LABELS_SINCE),
    Name(f"{_GANG}.bundle_selectors.resource_requests", since=_LABELS_SINCE),
    *(
        Name(f"{_REQUEST}.request.label_selectors.label_constraints.{it}", since=_LABELS_SINCE)
        for it in ("label_key", "label_values", "operator")
    ),
)
# The client's methods and how we call them, in the form of `Name.call`.
_CALLS: dict[str, tuple[int | str, ...]] = {
    "get_all_node_info": (0, "timeout"),
    "get_cluster_resource_state": (0, "timeout_s"),
    "internal_kv_get": (3,),
    "drain_node": (4,),
}


class Gcs:
    """A GCS client. Never create one in the user's process: it exits if the GCS goes away."""

    def __init__(self, address: str) -> None:
        from ray._raylet import GcsClient
        from ray.core.generated import autoscaler_pb2

        self._client = GcsClient(address=address)
        self._messages = autoscaler_pb2
        self._raylets: dict[str, str] = {}
        # Only a connected client shows its methods.
        require(
            Name(f"ray._raylet:GcsClient.{method}", call, of=self._client)
            for method, call in _CALLS.items()
        )

    def has_nodes(self) -> bool:
        return bool(self._client.get_all_node_info(timeout=_RPC_SECONDS))

    def raylet_address(self, ray_node_id: str) -> str:
        if ray_node_id not in self._raylets:
            self._raylets = {
                it.node_id.hex(): join_address(it.node_manager_address, it.node_manager_port)
                for it in self._client.get_all_node_info(timeout=_RPC_SECONDS).values()
            }
        return self._raylets[ray_node_id]

    def load(self, autoscaler: str) -> dict[str, Any]:
        """Each live node's usage, and the pending demand, as plain values for `control.load`."""
        state = self._messages.GetClusterResourceStateReply.FromString(
            self._client.get_cluster_resource_state(timeout_s=_RPC_SECONDS)
        ).cluster_resource_state
        status = self._messages.NodeStatus
        return {
            "nodes": {
                node.node_id.hex(): {
                    "total": dict(node.total_resources),
                    "available": dict(node.available_resources),
                    "idle_seconds": node.idle_duration_ms / 1000,
                    "labels": dict(getattr(node, "labels", {})),
                    "activity": list(getattr(node, "node_activity", ())),
                }
                for node in state.node_states
                if node.status != status.DEAD
            },
            "requests": [
                plain_request(it.request, it.count) for it in state.pending_resource_requests
            ],
            "placement_groups": [
                {
                    # Ray writes "<id>:<strategy>|<state>".
                    "strategy": gang.details.partition(":")[2].partition("|")[0],
                    "bundles": [plain_request(bundle, 1) for bundle in _bundles(gang)],
                }
                for gang in state.pending_gang_resource_requests
            ],
            "constraints": self._constraints(state, autoscaler),
        }

    def _constraints(self, state: Any, autoscaler: str) -> list[dict[str, Any]]:
        """What `request_resources` has asked for. Autoscaler v1 keeps it in the key-value store."""
        if autoscaler == "v1":
            text = self._client.internal_kv_get(b"autoscaler_resource_request", None, _RPC_SECONDS)
            bundles = json.loads(text or "[]")
            return [{"resources": it, "count": 1, "labels": []} for it in bundles if it]
        return [
            plain_request(it.request, it.count)
            for constraint in state.cluster_resource_constraints
            # Ray 2.37 calls this field `min_bundles`. Ray 2.49 has the new name.
            for it in getattr(constraint, "resource_requests", None)
            or getattr(constraint, "min_bundles", ())
        ]

    def drain(self, ray_node_id: str, only_if_idle: bool, why: str) -> bool:
        """Asks a raylet to take no more work, and to exit once it is idle.

        Returns whether it accepted. With `only_if_idle`, a busy raylet refuses.
        """
        reason = "IDLE_TERMINATION" if only_if_idle else "PREEMPTION"
        code = self._messages.DrainNodeReason.Value(f"DRAIN_NODE_REASON_{reason}")
        accepted, _ = self._client.drain_node(ray_node_id, code, why, 0)
        return bool(accepted)

    def deaths(self) -> dict[str, tuple[str, str]]:
        """Ray's reason and message for each node that it considers dead, by our node id."""
        return {
            info.instance_id: (
                info.death_info.Reason.Name(info.death_info.reason),
                info.death_info.reason_message,
            )
            for info in self._client.get_all_node_info(timeout=_RPC_SECONDS).values()
            if info.state == info.DEAD
        }


def _bundles(gang: Any) -> Any:
    selectors = getattr(gang, "bundle_selectors", None)
    return selectors[0].resource_requests if selectors else gang.requests


def plain_request(request: Any, count: int) -> dict[str, Any]:
    """One of Ray's resource requests as a dict, which `Request.read` accepts."""
    selectors = getattr(request, "label_selectors", None)
    return {
        "resources": dict(request.resources_bundle),
        "count": count,
        "labels": [
            {
                "key": constraint.label_key,
                "values": sorted(constraint.label_values),
                "negated": constraint.operator == 2,  # LABEL_OPERATOR_NOT_IN
            }
            for constraint in (selectors[0].label_constraints if selectors else ())
        ],
    }
