"""Asks YARN's node manager about the container that this process is in."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

_TIMEOUT = 3.0
_PREFIX = "yarn.nodemanager."
_TRUSTS_CGROUPS_SINCE = (3, 3)


def container() -> dict[str, Any] | None:
    """The size of this process's YARN container, and how YARN enforces it.

    It asks the node manager, whose settings may differ from the yarn-site.xml that a client has.
    Returns None outside YARN, and if the node manager's web port requires Kerberos or TLS.
    """
    with contextlib.suppress(
        OSError, LookupError, ValueError, http.client.HTTPException, ElementTree.ParseError
    ):
        own = json.loads(_ask_node_manager(f"/ws/v1/node/containers/{os.environ['CONTAINER_ID']}"))
        version = json.loads(_ask_node_manager("/ws/v1/node/info"))["nodeInfo"][
            "nodeManagerVersion"
        ]
        conf = ElementTree.fromstring(_ask_node_manager("/conf"))
        settings = {it.findtext("name", ""): it.findtext("value", "") for it in conf}
        size = int(own["container"]["totalMemoryNeededMB"]) << 20
        return {"size": size, "jvm_mapped": _mapped_by_jvm(), **checks(settings, version)}
    return None


def checks(settings: Mapping[str, str], version: str) -> dict[str, Any]:
    """Which memory checks a YARN node manager runs, given its settings and version."""

    def is_on(name: str) -> bool:
        return settings.get(_PREFIX + name, "").strip().lower() == "true"

    # From Hadoop 3.3, `resource.memory.enforced` alone turns the polling checks off, even if
    # cgroups are off too.
    polls = (
        tuple(map(int, re.findall(r"\d+", version)[:2])) < _TRUSTS_CGROUPS_SINCE
        or is_on("elastic-memory-control.enabled")
        or not is_on("resource.memory.enforced")
    )
    by_cgroup = is_on("resource.memory.enabled") and is_on("resource.memory.enforced")
    physical = polls and is_on("pmem-check-enabled")
    virtual = polls and is_on("vmem-check-enabled")
    return {
        "is_enforced": by_cgroup or physical,
        "sums_rss": physical and not is_on("container-monitor.procfs-tree.smaps-based-rss.enabled"),
        "virtual_ratio": float(settings[_PREFIX + "vmem-pmem-ratio"]) if virtual else None,
    }


def _mapped_by_jvm() -> int:
    """The virtual size of the nearest JVM ancestor. It hardly grows: the heap is reserved whole."""
    pid = os.getppid()
    with contextlib.suppress(OSError):  # at pid 0, or at a process that /proc hides
        while True:
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            status = {name: value.split() for name, _, value in (it.partition(":") for it in lines)}
            if status["Name"] == ["java"]:
                return int(status["VmSize"][0]) << 10
            pid = int(status["PPid"][0])
    return 0


def _ask_node_manager(path: str) -> bytes:
    address = os.environ["NM_HOST"], int(os.environ["NM_HTTP_PORT"])
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=_TIMEOUT)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read()
