"""Turns a cluster's spec into each node's spec, and into the Spark job that runs a worker."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from typing import Any

from ray_on_spark_server.nodes import LOCAL_EXECUTOR, Node
from ray_on_spark_server.spark.jobs import Job

from ..config.units import counted
from ..node.packaging import portable
from ..node.ray_compat.files import current_cluster_file
from ..node.spec import HEAD, NodeSpec
from ..sizing import memory_environment
from ..sizing.plan import NodeShape
from ..sizing.spark_conf import manager_of
from .cluster_spec import ClusterSpec

_OF_MONITORING = {"DASHBOARD_METRIC_PORT", "RAY_PROMETHEUS_HOST", "RAY_GRAFANA_HOST"}


class NodeSpecs:
    """Makes the `NodeSpec`s of one cluster. A node knows nothing but what is in its spec."""

    def __init__(self, spec: ClusterSpec) -> None:
        self._security = spec.security
        self._cluster_id = spec.cluster_id
        self._name = spec.settings.name
        self._plan = spec.settings.plan
        self._config = config = spec.config
        self._application = spec.application
        self._platform = platform = spec.platform
        self._env = platform.node_environment() | config.node_variables()
        self._temp_root = config.temp_root or platform.temp_root()
        rays_folder = str(current_cluster_file().parent) if platform.is_global else None
        self._stable_dir = config.stable_dir or rays_folder
        # Where the dashboard listens, and the status page too if it has a server of its own.
        public = platform.dashboard_needs_all_interfaces
        self.host_of_pages = config.dashboard_host or ("0.0.0.0" if public else "127.0.0.1")

    def head(self, autoscaler: str) -> NodeSpec:
        config = self._config
        return self._spec(
            HEAD,
            HEAD,
            self._plan.head,
            config.head_node_options,
            ip=self._application.head_host,
            dashboard_host=self.host_of_pages if config.dashboard else None,
            address_file=str(current_cluster_file()) if self._platform.is_global else None,
            autoscaler=autoscaler,
            is_monitored=bool(self._stable_dir or _OF_MONITORING & {*os.environ, *self._env}),
            worker_options=_plain(config.worker_node_options),
            # The autoscaler must import this package, however this process found it.
            launcher_path=[os.path.abspath(path) for path in sys.path],
        )

    def worker_job(self, server_port: int, gcs_port: int, node: Node) -> Job:
        """A job that starts the worker, or that only holds slots for one that is parked."""
        group, claim = self._plan.groups[node.group], node.job.claim
        is_local = manager_of(self._application.conf) == "local"
        spec = self._spec(
            node.node_id,
            node.group,
            group.shape,
            self._config.worker_node_options,
            server_port=server_port,
            gcs_port=gcs_port,
            kept_variables=self._application.executor_variables(),
            epoch=node.epoch,
            outlives_task=group.outlives_task,
        )
        if node.sharing.socket:
            spec.executor = None if is_local else node.executor
            task = portable(
                "slots", "hold", dataclasses.asdict(spec), node.sharing.socket, claim.tasks
            )
        else:
            spec.executor = LOCAL_EXECUTOR if is_local else None
            task = portable("task", "run", dataclasses.asdict(spec))
        size = counted(spec.cpus, "CPU") + (f", {counted(spec.gpus, 'GPU')}" if spec.gpus else "")
        self._platform.on_spark_job(node.spark_job_group_id)
        return Job(
            node.spark_job_group_id,
            f"Ray worker {node.node_id} ({size}) of cluster {self._name}. "
            "This job runs for as long as the worker has its slots.",
            task,
            claim.tasks,
            claim.shape,
            None if is_local else claim.executor,
            goes_first=self._config.lend_to_spark,
        )

    def _spec(
        self, node_id: str, group: str, shape: NodeShape, options: dict[str, Any], **rest: Any
    ) -> NodeSpec:
        plan, security = self._plan, self._security
        container = plan.drivers_container if group == HEAD else plan.executors_container
        # YARN itself sets the allocator's variable in every container.
        set_in_driver = os.environ.keys() - {"MALLOC_ARENA_MAX"}
        set_by_user = set_in_driver if group == HEAD else self._application.executor_variables()
        memory_variables = memory_environment.for_node(container, shape, but=set_by_user)
        return NodeSpec(
            cluster_id=self._cluster_id,
            node_id=node_id,
            group=group,
            **dataclasses.asdict(dataclasses.replace(shape, resources=shape.custom_resources())),
            options=_plain(options),
            env=memory_variables | self._env,
            memory_advice=plan.head_advice if group == HEAD else plan.worker_advice,
            ray_token=security.token,
            ray_checks_token=security.ray_checks_token,
            read_key=security.read_key,
            has_tls=security.ray_has_tls,
            users_tls_files=security.users_files,
            server_authority=security.job_servers_authority,
            secret=security.secret,
            port_range=list(ports) if (ports := self._config.port_range) else None,
            temp_root=self._temp_root,
            collect_log_to_path=self._config.collect_log_to_path,
            stable_dir=self._stable_dir,
            server_host=self._application.head_host,
            ray_version=self._application.ray_version,
            **rest,
        )


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """A path or a NumPy number becomes the text that it would be on a command line."""
    return dict(json.loads(json.dumps(options, default=str)))
