"""Databricks: the dashboard's proxy, the local disk, credentials and auto-shutdown."""

import contextlib
import html
import logging
import math
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ray_on_spark.errors import ConfigError
from ray_on_spark.platforms.base import Platform
from ray_on_spark.sizing.grant import Growth
from ray_on_spark.sizing.plan import ClusterPlan
from ray_on_spark_server.spark.jobs import is_connect

logger = logging.getLogger("ray_on_spark")

AUTOSHUTDOWN_MINUTES = "DATABRICKS_RAY_ON_SPARK_AUTOSHUTDOWN_MINUTES"
LOCAL_DISK = Path("/local_disk0")
_DRIVER_CLASS = "com.databricks.backend.daemon.driver.DriverLocal"

_DEFAULT_AUTOSHUTDOWN_MINUTES = "30"
_SECONDS_TO_SCALE_DOWN = 40  # on job compute; all-purpose compute waits longer
_NODE_DEFAULTS = {
    # Left to choose, Gloo and NCCL can pick an interface that other nodes cannot reach.
    "GLOO_SOCKET_IFNAME": "eth0",
    "NCCL_SOCKET_IFNAME": "eth0",
    # The MLflow callback of Hugging Face Transformers misbehaves on Databricks.
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}
# In order of preference. Only one set is passed on: the Databricks SDK refuses a mixture.
_CREDENTIAL_SETS = (
    ("DATABRICKS_HOST", "DATABRICKS_TOKEN"),
    ("DATABRICKS_HOST", "DATABRICKS_CLIENT_ID", "DATABRICKS_CLIENT_SECRET"),
)
_PREEMPTION = "spark.databricks.preemption"
_DOMAINS = (".databricks.com", ".azuredatabricks.net", ".databricks.azure.us")


def is_databricks(spark: Any) -> bool:
    return _is_in_runtime() or is_databricks_connect(spark)


def is_databricks_connect(spark: Any) -> bool:
    """Whether this is a Spark Connect session on Databricks, in a notebook or from outside.

    It does not call the server, which may be stopped.
    """
    if not is_connect(spark):
        return False
    has_its_client = "databricks.connect" in sys.modules  # for a workspace with a private name
    return _is_in_runtime() or has_its_client or str(spark.client.host).endswith(_DOMAINS)


class Databricks(Platform):
    """Most of these calls to the runtime are private. If one fails, only its feature is lost."""

    dashboard_needs_all_interfaces = True

    def __init__(self, spark: Any, is_global: bool) -> None:
        super().__init__(spark, is_global)
        self._warned: set[str] = set()
        self._warned_lock = threading.Lock()

    def check_session(self) -> None:
        if not is_connect(self.spark):
            return
        cause = (
            "This Databricks compute gives only a Spark Connect session, as standard (shared) "
            "access mode and serverless compute do"
            if _is_in_runtime()
            else "This is a Databricks Connect session"
        )
        raise ConfigError(
            f"{cause}, and Ray's nodes cannot run on its executors and reach this process. Start "
            "the cluster from a notebook or job on classic compute with dedicated (single user) "
            "access mode."
        )

    def growth(self) -> Growth | None:
        tags = "spark.databricks.clusterUsageTags"
        if self._conf(f"{tags}.clusterScalingType") != "autoscaling":
            return None
        with self._optional("Ray's workers will not make this compute grow"):
            window = self._conf("spark.databricks.aggressiveWindowDownS") or _SECONDS_TO_SCALE_DOWN
            return Growth(int(self._conf(f"{tags}.clusterMaxWorkers") or ""), float(window))
        return None

    def warnings(self, plan: ClusterPlan, lend_to_spark: bool) -> list[str]:
        if not self._preempts():
            return []
        harms = []
        if names := [repr(name) for name, it in plan.groups.items() if not it.outlives_task]:
            harms.append(
                f"a worker of group {' or '.join(names)} cannot park, so it ends with its task "
                "and loses its actors and objects"
            )
        if not lend_to_spark:
            harms.append("workers lose their slots in spite of lend_to_spark=False")
        if not harms:
            return []
        return [
            f"Databricks kills running tasks for a Spark job that has waited too long. Then "
            f"{', and '.join(harms)}. Set {_PREEMPTION}.enabled to false in the compute's Spark "
            "config, and restart it."
        ]

    def temp_root(self) -> str | None:
        if LOCAL_DISK.is_dir():
            return str(LOCAL_DISK / "tmp")
        self._warn_once("Ray's files go to the default temp folder", f"{LOCAL_DISK} is missing")
        return None

    def shared_storage(self, conf: Mapping[str, str]) -> str:
        return (
            "a Unity Catalog volume, as '/Volumes/catalog/schema/volume/ray_results', or "
            "'/dbfs/tmp/ray_results' where the workspace has DBFS"
        )

    def node_environment(self) -> dict[str, str]:
        # The driver's value beats our default, and executors keep a value of their own.
        settings = {
            name: os.environ.get(name, default)
            for name, default in _NODE_DEFAULTS.items()
            if self._conf(f"spark.executorEnv.{name}") is None
        }
        return settings | self._mlflow_credentials()

    def link_to(self, port: int) -> str | None:
        with self._optional("The Ray dashboard has no Databricks link"):
            workspace_id = self._cluster_tag("orgId")
            path = f"/driver-proxy/o/{workspace_id}/{self._cluster_tag('clusterId')}/{port}/"
            return _proxy_origin(self._conf("spark.databricks.workspaceUrl"), workspace_id) + path
        return None

    def on_dashboard(self, port: int, key_path: str = "") -> None:
        if (link := self.link_to(port)) is None:
            return
        link = f"{link.removesuffix('/')}{key_path}/"
        path = urlsplit(link).path
        with self._optional(f"The notebook cannot show the Ray dashboard's link, {link}"):
            # The notebook resolves a bare path itself, also behind a private domain.
            _display_html(
                f'<p><a href="{html.escape(path)}" target="_blank">Open the Ray dashboard</a></p>'
            )

    def on_spark_job(self, job_group_id: str) -> None:
        with self._optional("Ray nodes are not registered as background Spark jobs"):
            _entry_point().registerBackgroundSparkJobGroup(job_group_id)

    def on_started(self, cluster: Any) -> None:
        limit = self.idle_limit()
        if limit is not None and self.seconds_since_user_activity() is not None:
            logger.info(
                "The Ray cluster closes once the notebook and Ray have been idle for %g minutes. "
                "Set %s before starting to change that, or to 0 to keep it running.",
                limit / 60,
                AUTOSHUTDOWN_MINUTES,
            )

    def idle_limit(self) -> float | None:
        # A global cluster serves other notebooks, whose activity this one cannot see.
        if self.is_global:
            return None
        text = os.environ.get(AUTOSHUTDOWN_MINUTES, _DEFAULT_AUTOSHUTDOWN_MINUTES)
        try:
            minutes = float(text)
        except ValueError:
            minutes = math.nan
        if math.isnan(minutes) or minutes < 0:
            raise ConfigError(
                f"{AUTOSHUTDOWN_MINUTES} is {text!r}. Set it to a positive number of minutes, "
                "or to 0 to keep the cluster running."
            )
        return minutes * 60 if 0 < minutes < math.inf else None

    def seconds_since_user_activity(self) -> float | None:
        with self._optional("The Ray cluster will not shut down when idle, so close it yourself"):
            return float(_entry_point().getIdleTimeMillisSinceLastNotebookExecution()) / 1000
        return None

    def _preempts(self) -> bool:
        with contextlib.suppress(ValueError):
            if (
                float(self._conf(f"{_PREEMPTION}.threshold") or "") == 0
            ):  # this turns preemption off
                return False
        return (self._conf(f"{_PREEMPTION}.enabled") or "").strip().lower() == "true"

    def _mlflow_credentials(self) -> dict[str, str]:
        for names in _CREDENTIAL_SETS:
            if all(os.environ.get(name) for name in names):
                return {name: os.environ[name] for name in names}
        choices = ", or ".join(" + ".join(names) for names in _CREDENTIAL_SETS)
        self._warn_once(
            "Ray tasks have no credentials for Databricks MLflow",
            f"set {choices}, before starting the cluster",
        )
        return {}

    def _cluster_tag(self, name: str) -> str:
        if value := self._conf(f"spark.databricks.clusterUsageTags.{name}"):
            return value
        from ray_on_spark_server.spark.jvm import java_class  # a Connect client may have no Py4J

        driver = java_class(self.spark.sparkContext, _DRIVER_CLASS)
        return str(driver.commandContext().get().toStringMap().apply("tags").apply(name))

    def _conf(self, key: str) -> str | None:
        # Some access modes raise for a setting that they hide.
        with contextlib.suppress(Exception):
            return self.spark.conf.get(key, None)
        return None

    @contextlib.contextmanager
    def _optional(self, loss: str) -> Iterator[None]:
        """If the block fails, warns once of `loss`, the feature that the user goes without."""
        try:
            yield
        except Exception as error:
            # An error from the JVM has its whole stack trace in its text.
            summary = str(error).partition("\n")[0]
            self._warn_once(loss, f"a Databricks call failed ({type(error).__name__}: {summary})")

    def _warn_once(self, loss: str, cause: str) -> None:
        with self._warned_lock:
            if loss in self._warned:
                return
            self._warned.add(loss)
        logger.warning("%s: %s.", loss, cause)


def _is_in_runtime() -> bool:
    return "DATABRICKS_RUNTIME_VERSION" in os.environ


def _proxy_origin(workspace_url: str | None, workspace_id: str) -> str:
    """The workspace's second domain, which serves the driver proxy. Each cloud names it its way."""
    host = (workspace_url or "").removeprefix("https://").rstrip("/")
    if not host:
        return ""
    if host.startswith("adb-") and host.endswith((".azuredatabricks.net", ".databricks.azure.us")):
        return f"https://adb-dp-{host.removeprefix('adb-')}"
    if host.endswith(".gcp.databricks.com"):
        return f"https://dp-{workspace_id}.{workspace_id[-1]}.gcp.databricks.com"
    if host.endswith(".cloud.databricks.com"):
        return f"https://dbc-dp-{workspace_id}.cloud.databricks.com"
    return f"https://{host}"


def _entry_point() -> Any:
    from dbruntime import UserNamespaceInitializer

    return UserNamespaceInitializer.getOrCreate().get_spark_entry_point()


def _display_html(markup: str) -> None:
    from IPython import get_ipython

    shell = get_ipython()
    if shell is None:
        raise RuntimeError("this process is not a notebook")
    shell.ns_table["user_global"]["displayHTML"](markup)
