"""The environment of a node's processes.

What a new process of this Python needs, to import what this one can.
"""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping, Sequence

from . import tls
from .folder import NodeFolder
from .processes import MARKER
from .ray_compat import raylet
from .ray_compat.http_guard import READ_KEY, TOKEN
from .ray_compat.installation import ray_folder
from .spec import NodeSpec

_ASK = "import json, sys; print(json.dumps(sys.path))"


@functools.cache
def missing_paths() -> list[str]:
    """Nothing, unless a launcher such as PEX put Ray on the path after Python had started."""
    if (folder := ray_folder()) is None:
        return []
    rays = str(folder.parent)
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if rays in (sysconfig.get_path("platlib"), *given):
        return []
    asked = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, check=True)
    its_own = json.loads(asked.stdout.splitlines()[-1])
    return [] if rays in its_own else [it for it in sys.path if it and it not in its_own]


_OF_ANOTHER_CLUSTER = (
    "RAY_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_AUTH_TOKEN_PATH",
    READ_KEY,
    tls.SWITCH,
    *tls.FILES,
)
_SET_BY_SPARK_FOR_A_TASK = (
    "OMP_NUM_THREADS",
    "PYTHONHASHSEED",
    "PYTHON_WORKER_FACTORY_",
    "PYTHON_UNIX_DOMAIN_ENABLED",
    "PYTHON_FAULTHANDLER_DIR",
    "PYSPARK_EXECUTOR_MEMORY_MB",
    "SPARK_REUSE_WORKER",
    "SPARK_BUFFER_SIZE",
    "SPARK_AUTH_SOCKET_TIMEOUT",
    "SPARK_JOB_ARTIFACT_UUID",
    "SPARK_PYTHON_RUNTIME",
    "SPARK_CONNECT_MODE_ENABLED",
    "_SPARK_AUTH_SECRET",
)
_DEFAULTS = {
    # Without this, Ray's process titles overwrite the marker in /proc/<pid>/environ.
    "SPT_NOENV": "1",
    # A store larger than /dev/shm is warned about in the plan; Ray would refuse it.
    "RAY_OBJECT_STORE_ALLOW_SLOW_STORAGE": "1",
    "RAY_ENABLE_MAC_LARGE_OBJECT_STORE": "1",  # likewise, for one above 2 GiB on macOS
    # Ray's own ten seconds for a local socket, in steps of 50 ms and not of one second.
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "200",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
}


def node_environment(spec: NodeSpec, inherited: Mapping[str, str]) -> dict[str, str]:
    env = {name: value for name, value in inherited.items() if name not in _OF_ANOTHER_CLUSTER}
    if spec.outlives_task:
        # Ray would end the idle Python processes of a parked worker, which has no free CPU.
        env = {"RAY_num_workers_soft_limit": str(spec.cpus)} | raylet.VARIABLES | env
    env = {**_DEFAULTS, **env, **spec.env}
    if missing := missing_paths():
        env["PYTHONPATH"] = python_path([], os.pathsep.join([env.get("PYTHONPATH", ""), *missing]))
    env[MARKER] = spec.folder
    env["RAY_CLOUD_INSTANCE_ID"] = spec.node_id
    env["RAY_NODE_TYPE_NAME"] = spec.group
    env["RAY_AUTH_MODE"] = "token" if spec.ray_checks_token else "disabled"
    if spec.ray_token:
        env[TOKEN] = spec.ray_token  # not in a file, which a cleaner could take
    if spec.read_key:
        env[READ_KEY] = spec.read_key
    if spec.has_tls:
        env |= tls.variables(NodeFolder(spec.folder))
    return env


def from_spark_task(
    task_env: Mapping[str, str],
    kept: Sequence[str],
    added_paths: Sequence[str],
    gpu_addresses: Sequence[str],
) -> dict[str, str]:
    """What a worker inherits. `kept` names the variables that the user set for executors."""
    env = {
        name: value
        for name, value in task_env.items()
        if name in kept or not name.startswith(_SET_BY_SPARK_FOR_A_TASK)
    }
    env["PYTHONPATH"] = python_path(added_paths, env.get("PYTHONPATH", ""))
    env["CUDA_VISIBLE_DEVICES"] = visible_devices(gpu_addresses, env.get("CUDA_VISIBLE_DEVICES"))
    return env


def python_path(added: Sequence[str], inherited: str) -> str:
    # Spark lists its own jar, whose index every Python process would then read as it starts.
    kept = [path for path in inherited.split(os.pathsep) if path and "/spark-core_" not in path]
    return os.pathsep.join(dict.fromkeys([*added, *kept]))


def visible_devices(addresses: Sequence[str], already_visible: str | None) -> str:
    """Where the executor's devices are already narrowed, Spark's numbers index into that list."""
    visible = [device.strip() for device in (already_visible or "").split(",") if device.strip()]
    return ",".join(
        visible[int(address)] if address.isdigit() and int(address) < len(visible) else address
        for address in addresses
    )
