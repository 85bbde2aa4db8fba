"""Turns a `NodeSpec` into the arguments of `ray start`."""

from __future__ import annotations

import json
from typing import Any

from . import ports
from .folder import NodeFolder
from .spec import NodeSpec

_NODE_PORTS = (
    "dashboard_agent_listen_port",
    "dashboard_agent_grpc_port",
    "runtime_env_agent_port",
    "metrics_export_port",
)
_HEAD_PORTS = ("port", "dashboard_port", "ray_client_server_port")
# Ray 2.37 has this option and Ray 2.61 does not, so it is passed only if `ray start` lists it.
DASHBOARD_GRPC_PORT = "dashboard_grpc_port"


def ports_to_reserve(spec: NodeSpec) -> list[str]:
    """The port options for which the owner chooses a port before Ray starts."""
    names = [*_NODE_PORTS, *(_HEAD_PORTS if spec.is_head else ())]
    if spec.port_range:  # without one, Ray lets the OS choose these
        names += ["node_manager_port", "object_manager_port"]
        names += [DASHBOARD_GRPC_PORT] if spec.is_head else []
    return names


def start_options(spec: NodeSpec) -> dict[str, Any]:
    """The options by name, with the user's own last. A value of None stands for a flag."""
    options: dict[str, Any] = {
        "node_ip_address": spec.ip,
        "temp_dir": NodeFolder(spec.folder).ray,
        "num_cpus": spec.cpus,
        "num_gpus": spec.gpus,
        "memory": spec.memory,
        "object_store_memory": spec.object_store_memory,
        "resources": spec.resources,
        "log_color": "false",
        "min_worker_port": 0,
        "max_worker_port": 0,
        **spec.ports,
    }
    if for_workers := ports.share(spec.port_range, "workers"):
        options["worker_port_list"] = ",".join(map(str, ports.shuffled(for_workers)))
    if spec.is_store_on_disk:
        options["plasma_directory"] = spec.folder
    if spec.labels:
        options["labels"] = spec.labels
    if spec.is_head:
        options.update(head=None, no_monitor=None)
        options["dashboard_host"] = spec.dashboard_host or "127.0.0.1"
        options["include_dashboard"] = spec.dashboard_host is not None
    else:
        options["address"] = spec.gcs_address
    return options | spec.options


def as_arguments(options: dict[str, Any], flags: set[str]) -> list[str]:
    """`flags` names the options that take no value."""
    arguments = []
    for key, value in options.items():
        name = "--" + key.replace("_", "-")
        if value is None or (key in flags and value is True):
            arguments.append(name)
        elif not (key in flags and value is False):
            arguments.append(f"{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return arguments
