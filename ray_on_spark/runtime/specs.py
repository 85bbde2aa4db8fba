"""From a cluster's settings to each node's spec, and each worker's Spark job."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from dataclasses import dataclass
from typing import Any

from ray_on_spark_server.jobs import Job
from ray_on_spark_server.nodes import Node

from ..config import ClusterConfig
from ..node.packaging import portable
from ..node.ray_internals import current_cluster_file
from ..node.spec import HEAD, NodeSpec
from ..platforms.base import Platform
from ..sizing.plan import ClusterPlan, NodeShape
from ..units import counted
from .application import Application


@dataclass(repr=False)
class Specs:
    cluster_id: str
    name: str
    config: ClusterConfig
    plan: ClusterPlan
    application: Application
    platform: Platform
    ray_token: str | None
    secret: str

    def __post_init__(self) -> None:
        self._env = self.platform.node_environment() | self.config.node_variables()
        self._temp_root = self.config.temp_root or self.platform.temp_root()
        rays_own = str(current_cluster_file().parent) if self.platform.is_global else None
        self._stable_dir = self.config.stable_dir or rays_own

    def head(self, autoscaler: str) -> NodeSpec:
        config = self.config
        public = self.platform.dashboard_needs_all_interfaces
        dashboard_host = config.dashboard_host or ("0.0.0.0" if public else "127.0.0.1")
        return self._spec(
            HEAD,
            HEAD,
            self.plan.head,
            config.head_node_options,
            ip=self.application.head_host,
            dashboard_host=dashboard_host if config.dashboard else None,
            address_file=str(current_cluster_file()) if self.platform.is_global else None,
            autoscaler=autoscaler,
            worker_options=_plain(config.worker_node_options),
            # The autoscaler must import this package, however this process found it.
            launcher_path=[os.path.abspath(path) for path in sys.path],
        )

    def worker_job(self, node: Node, server_port: int, gcs_port: int) -> Job:
        group = self.plan.groups[node.group]
        spec = self._spec(
            node.node_id,
            node.group,
            group.shape,
            self.config.worker_node_options,
            server_port=server_port,
            gcs_port=gcs_port,
            secret=self.secret,
            kept_variables=self.application.executor_variables(),
        )
        size = counted(spec.cpus, "CPU") + (f", {counted(spec.gpus, 'GPU')}" if spec.gpus else "")
        self.platform.on_spark_job(node.spark_job_group_id)
        return Job(
            node.spark_job_group_id,
            f"Ray worker {node.node_id} ({size}) of cluster {self.name}. "
            "This job runs for as long as the worker does.",
            portable("task", "run", dataclasses.asdict(spec)),
            group.tasks,
            group.task_shape,
        )

    def _spec(
        self, node_id: str, group: str, shape: NodeShape, options: dict[str, Any], **rest: Any
    ) -> NodeSpec:
        return NodeSpec(
            cluster_id=self.cluster_id,
            node_id=node_id,
            group=group,
            **dataclasses.asdict(shape),
            options=_plain(options),
            env=self._env,
            ray_token=self.ray_token,
            temp_root=self._temp_root,
            collect_log_to_path=self.config.collect_log_to_path,
            stable_dir=self._stable_dir,
            server_host=self.application.head_host,
            ray_version=self.application.ray_version,
            **rest,
        )


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """A path or a NumPy number becomes the text that it would be on a command line."""
    return dict(json.loads(json.dumps(options, default=str)))
