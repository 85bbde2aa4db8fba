"""Runs the hook class that RAY_ON_SPARK_START_HOOK names, as `ray.util.spark` would."""

from __future__ import annotations

import inspect
import pkgutil
from typing import Any

from ..errors import ConfigError
from .base import Platform


class StartHook(Platform):
    # Such a hook is how a platform puts its proxy in front of the dashboard.
    dashboard_needs_all_interfaces = True

    def __init__(self, spark: Any, is_global: bool, class_path: str) -> None:
        super().__init__(spark, is_global)
        self._dashboard_port: int | None = None
        self._of_the_head: dict[str, object] = {}
        try:
            hook_class = pkgutil.resolve_name(class_path)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(
                f"RAY_ON_SPARK_START_HOOK={class_path} cannot be loaded: {error}. "
                "Give it as package.module.Class, or unset it."
            ) from None
        takes_mode = "is_global" in inspect.signature(hook_class).parameters
        self._hook = hook_class(is_global=is_global) if takes_mode else hook_class()

    def temp_root(self) -> str | None:
        return self._call("get_default_temp_root_dir")

    def node_environment(self) -> dict[str, str]:
        return dict(self._call("custom_environment_variables") or {})

    def on_head(self, cluster_id: str, client_port: int, temp_dir: str) -> None:
        self._of_the_head = {
            "cluster_unique_id": cluster_id,
            "ray_client_server_port": client_port,
            "temp_dir": temp_dir,
        }

    def on_dashboard(self, port: int, key_path: str = "") -> None:
        self._dashboard_port = port

    def on_spark_job(self, job_group_id: str) -> None:
        self._call("on_spark_job_created", job_group_id)

    def on_started(self, cluster: Any) -> None:
        groups = cluster.plan.groups.values()
        # What such a hook finds on the handle that `ray.util.spark` gives it.
        vars(cluster).update(
            min_worker_nodes=sum(group.min_workers for group in groups),
            max_worker_nodes=sum(group.max_workers for group in groups),
            ray_dashboard_port=self._dashboard_port,
            **self._of_the_head,
        )
        self._call("on_cluster_created", cluster)
        # Asking for the link waits until the dashboard is up.
        if hasattr(self._hook, "on_ray_dashboard_created") and cluster.dashboard_link:
            self._hook.on_ray_dashboard_created(self._dashboard_port)

    def _call(self, name: str, *arguments: Any) -> Any:
        method = getattr(self._hook, name, None)
        return method(*arguments) if method else None
