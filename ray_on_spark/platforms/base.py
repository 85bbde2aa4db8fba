"""The hooks through which a hosting platform takes part in a cluster's life."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..sizing.grant import Growth
from ..sizing.plan import ClusterPlan
from ..sizing.spark_conf import manager_of


class Platform:
    """The hooks, with the defaults for plain Spark. A platform overrides those that it needs."""

    dashboard_needs_all_interfaces: bool = False

    def __init__(self, spark: Any, is_global: bool) -> None:
        self.spark = spark
        self.is_global = is_global

    def check_session(self) -> None:
        """Raises `ConfigError` if no cluster can run in this session."""

    def growth(self) -> Growth | None:
        """None unless the platform adds executors by itself, without dynamic allocation."""
        return None

    def warnings(self, plan: ClusterPlan, lend_to_spark: bool) -> list[str]:
        """What the user should change for this plan to work well here."""
        return []

    def temp_root(self) -> str | None:
        """Where node folders go, unless the user says."""
        return None

    def shared_storage(self, conf: Mapping[str, str]) -> str:
        """Says in words where to keep files that every host must see."""
        bucket = "a bucket, as 's3://bucket/ray_results'"
        return {
            "yarn": f"a folder in HDFS, as 'hdfs://namenode:8020/ray_results', or {bucket}",
            "kubernetes": f"{bucket}, or a ReadWriteMany volume that every pod mounts",
        }.get(manager_of(conf), f"a folder that every host mounts, as from NFS, or {bucket}")

    def node_environment(self) -> dict[str, str]:
        """Variables for every Ray node."""
        return {}

    def link_to(self, port: int) -> str | None:
        """How a browser reaches a port of the driver, if not directly. It ends in a slash."""
        return None

    def on_head(self, cluster_id: str, client_port: int, temp_dir: str) -> None:
        """Called when the head is up."""

    def on_dashboard(self, port: int, key_path: str = "") -> None:
        """Called when the head is up and will have a dashboard, at this port and path."""

    def on_spark_job(self, job_group_id: str) -> None:
        """Called before a worker's Spark job is submitted."""

    def on_started(self, cluster: Any) -> None:
        """Called before the cluster is returned to the user."""

    def idle_limit(self) -> float | None:
        """Seconds without user or Ray activity after which the cluster closes; None for never."""
        return None

    def seconds_since_user_activity(self) -> float | None:
        """None when unknown, which keeps the cluster open."""
        return None
