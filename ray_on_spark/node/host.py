"""Describes the host that this process is on: its cores, memory, limits and Ray version.

The driver calls this for its own host, and runs it in a Spark task to learn about executors. The
messages for a host that cannot run a node are here too.
"""

from __future__ import annotations

import contextlib
import json
import os
import resource
import shutil
import socket
import sys
from pathlib import Path
from typing import Any

from .spec import join_address


def describe(server: tuple[str, int], task_facts: object) -> str:
    """A Spark task. Returns `facts` as JSON, and whether it can connect to `server`."""
    return json.dumps({**facts("WORKER"), "unreachable": _try_to_reach(*server)})


def name_unless_it_sees(path: str, task_facts: object) -> str:
    """A Spark task. Returns this host's name as a line if `path` is missing here, or else ""."""
    return "" if os.path.exists(path) else f"{socket.gethostname()}\n"


def facts(role: str) -> dict[str, Any]:
    """`role` selects the RAY_ON_SPARK_<role>_* variables, which override what is measured."""
    from . import yarn  # only here, like other large imports that a node's processes do not need

    def override(name: str) -> int | None:
        value = os.environ.get(f"RAY_ON_SPARK_{role}_{name}")
        return int(value) if value else None

    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    memory = override("PHYSICAL_MEMORY_BYTES") or physical
    limit = cgroup_memory_limit()
    shared = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else memory
    address_space = resource.getrlimit(resource.RLIMIT_AS)[1]
    return {
        "host": socket.gethostname(),
        "python": sys.executable,
        "system": sys.platform,
        "ray_version": ray_version(),
        "cores": usable_cores(),
        "told_cores": override("CPU_CORES"),
        "told_gpus": override("GPU_NUM"),
        "gpus": len(list(Path("/dev").glob("nvidia[0-9]*"))),
        "memory": memory,
        "cgroup_limit": limit if limit and limit < memory else None,
        "shared_memory": override("SHARED_MEMORY_BYTES") or shared,
        "address_space_limit": None if address_space == resource.RLIM_INFINITY else address_space,
        "yarn": yarn.container(),
    }


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def cgroup_memory_limit(root: Path = Path("/")) -> int | None:
    """The tightest limit on this process's cgroup or any above it, in version 1 or 2."""
    limits = []
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # no file, or "max"
                    limits.append(int((mount / level / name).read_text()))
    return min(limits, default=None)


def ray_version() -> str | None:
    import importlib.metadata

    try:
        return importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        return None


def ray_problem(wanted: str, found: str | None, python: str) -> str | None:
    if found == wanted:
        return None
    return (
        f"The executors' Python ({python}) has {f'Ray {found}' if found else 'no Ray'}, and the "
        f"driver has Ray {wanted}. Install 'ray[default]=={wanted}' there, or point "
        "PYSPARK_PYTHON at a Python that has it."
    )


def folder_problem(error: OSError) -> str:
    return (
        f"Cannot set up a Ray node on {socket.gethostname()}: {error}. Pass temp_root= "
        "with a writable folder that has free space."
    )


def unreachable(server_host: str, server_port: int, error: object) -> str:
    return (
        f"The executor on {socket.gethostname()} cannot reach this process at "
        f"{join_address(server_host, server_port)} ({error}). Ray's head runs beside this process, "
        "so executors must be able to connect to it: open the firewall between them, or pass "
        "head_host= with an address of this machine that they can reach."
    )


def _try_to_reach(host: str, port: int) -> str | None:
    try:
        socket.create_connection((host, port), 4).close()
    except OSError as error:
        return unreachable(host, port, error)
    return None
