"""The description of one node, which the driver sends to the node's host."""

from __future__ import annotations

import socket
from dataclasses import dataclass, field
from typing import Any

HEAD = "head"  # the head's node id, and the name of its group
HEAD_ID_VARIABLE = "RAY_ON_SPARK_HEAD_RAY_NODE_ID"  # how the autoscaler learns the head's Ray id
TOKEN = "RAY_AUTH_TOKEN"
READ_KEY = "RAY_ON_SPARK_READ_KEY"  # set only on nodes whose ports need this guard


@dataclass
class NodeSpec:
    """Everything that a host needs to know to run one node, whether the head or a worker.

    The driver fills in most fields, and the node's host adds the last section. The spec passes
    from process to process as JSON, so it has only plain values. Its repr hides the secrets.
    """

    cluster_id: str
    node_id: str  # ours, such as "worker-1". Ray's id of the node is always called `ray_node_id`
    group: str  # a worker group's name, or HEAD

    # What the node offers to Ray. Sizes are in bytes.
    cpus: int
    gpus: int
    memory: int
    object_store_memory: int
    resources: dict[str, int]
    labels: dict[str, str]

    options: dict[str, Any]  # the user's further `ray start` options
    env: dict[str, str]  # further environment variables
    ray_token: str | None
    temp_root: str | None  # where the node's folder is created
    collect_log_to_path: str | None  # an absolute path, or a URI that may hold credentials
    ray_checks_token: bool = False  # whether Ray's own token authentication is on
    read_key: str | None = None  # set if Ray's HTTP ports need our guard (see http_guard.py)
    has_tls: bool = False  # whether Ray's mutual TLS is on
    users_tls_files: dict[str, str] = field(default_factory=dict)  # paths, by Ray's variable
    server_authority: str | None = None  # the job server's CA certificate, if it speaks HTTPS
    port_range: list[int] | None = None  # the first and last port that the node may use
    is_store_on_disk: bool = False  # the object store is in the node's folder, not in /dev/shm
    stable_dir: str | None = None  # see stable_links.py
    server_host: str = ""  # the host of the job server, and of the GCS
    server_port: int = 0
    secret: str = ""  # for calls to the job server and to the head proxy
    ray_version: str = ""  # the driver's, which every node must have
    kept_variables: list[str] = field(default_factory=list)  # the names in spark.executorEnv
    memory_advice: str = ""  # added to the report when the node runs out of memory
    gcs_port: int = 0

    # A worker only
    epoch: int = 0  # the number of its current Spark job (see slots.py)
    outlives_task: bool = False  # its node agent is a separate process, so it can be parked

    # The head only
    dashboard_host: str | None = None  # None if there is no dashboard
    address_file: str | None = None  # where the driver advertises a global cluster
    autoscaler: str = "v2"
    # The head checks the workers' options, so that a bad one fails the cluster's start.
    worker_options: dict[str, Any] = field(default_factory=dict)
    is_monitored: bool = False  # Prometheus needs the files and the port of the dashboard
    launcher_path: list[str] = field(default_factory=list)  # the driver's sys.path

    # Filled in on the node's host
    ip: str = ""
    folder: str = ""
    ports: dict[str, int] = field(default_factory=dict)  # by `ray start` option
    attempt: str = ""  # the attempt id of the Spark task that started the worker
    executor_pid: int | None = None
    executor: tuple[str, str] | None = None  # the executor's host and id, as Spark names them
    owner_stderr: int | None = None  # the driver's stderr, as a descriptor of the head's supervisor
    upload_pipe: int | None = None  # likewise, where the upload of the head's logs reports

    @property
    def is_head(self) -> bool:
        return self.group == HEAD

    @property
    def has_log_store(self) -> bool:
        """Whether `collect_log_to_path` is a URI."""
        return not (self.collect_log_to_path or "/").startswith("/")

    @property
    def gcs_address(self) -> str:
        return join_address(self.server_host, self.gcs_port)

    def __repr__(self) -> str:
        return f"NodeSpec({self.node_id})"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
