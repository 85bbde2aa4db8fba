"""The Spark application that a cluster runs in, and the plan for it."""

from __future__ import annotations

import contextlib
import re
import socket
from collections.abc import Callable, Iterator
from typing import Any

from ray_on_spark_server.spark.jobs import (
    SparkHasStopped,
    SparkJobs,
    UnsupportedSpark,
    context_of,
    is_connect,
)

from ..config.model import ClusterConfig
from ..errors import ConfigError
from ..node.host import ray_version
from ..node.spec import family_of
from ..sizing.grant import Growth, read_grant
from ..sizing.plan import ClusterPlan
from ..sizing.planner import make_plan
from ..sizing.probe import probe_executor, this_host
from ..sizing.spark_conf import is_on

_STOPPED = "This Spark session has been stopped. Create a new one first."


@contextlib.contextmanager
def _unsupported_as_config_error() -> Iterator[None]:
    try:
        yield
    except UnsupportedSpark as error:
        raise ConfigError(str(error)) from None


class Application:
    """What the driver has learnt of the user's Spark session, classic or Connect.

    `head_host` is the address at which executors reach this host, and `bind_host` the one on which
    to listen. They differ behind NAT, as with `spark.driver.bindAddress`.
    """

    @_unsupported_as_config_error()
    def __init__(self, session: Any, config: ClusterConfig) -> None:
        self.session = session
        try:
            self.jobs = _jobs_of(self.session)
        except SparkHasStopped:
            raise ConfigError(_STOPPED) from None
        if self.jobs.is_stopped():
            raise ConfigError(_STOPPED)
        if is_connect(session):
            _refuse_old_connect(session)
        self.conf = self.jobs.conf()
        self._config = config
        self.head_host, self.bind_host = self._addresses()
        self.ray_version = ray_version() or ""
        if not self.ray_version:
            raise ConfigError("Ray is not installed in this Python. Install 'ray[default]'.")
        self.ray_release = tuple(int(part) for part in re.findall(r"\d+", self.ray_version)[:2])

    @_unsupported_as_config_error()
    def plan(
        self, is_global: bool, growth: Growth | None, say: Callable[[str], None]
    ) -> ClusterPlan:
        """Runs one Spark task to measure an executor, and sizes the nodes from that."""
        timeout = self._config.startup_timeout
        with self.jobs.trial():
            executor = probe_executor(
                self.jobs, self.bind_host, self.head_host, timeout, say, self._config.port_range
            )
        grant = read_grant(self.conf, self.jobs.executors(), executor, growth)
        plan = make_plan(self._config, grant, this_host(), is_global)
        shapes = (it.task_shape for it in plan.groups.values() if it.task_shape)
        self.jobs.prepare_for(grant.slots_per_executor, shapes)
        return plan

    def allocation_ratio(self) -> float:
        """The share of its pending tasks for which Spark requests executors, from above 0 to 1."""
        if not is_on(self.conf, "spark.dynamicAllocation.enabled"):
            return 1.0
        return float(self.conf.get("spark.dynamicAllocation.executorAllocationRatio", 1))

    def executor_variables(self) -> list[str]:
        """The names of the environment variables that the user set for executors."""
        prefix = "spark.executorEnv."
        names = [key.removeprefix(prefix) for key in self.conf if key.startswith(prefix)]
        # PySpark adds these two to the settings by itself.
        return [name for name in names if name not in ("PYTHONHASHSEED", "SPARK_BUFFER_SIZE")]

    def _addresses(self) -> tuple[str, str]:
        """The address that executors call, and the one to listen on."""
        advertised, bound = self.jobs.driver_addresses()
        if self._config.head_host:
            advertised = bound = self._config.head_host
        head_host, bind_host = _resolve(advertised), _resolve(bound)
        if bind_host in ("0.0.0.0", "::") and _is_local(head_host):
            bind_host = head_host
        return head_host, bind_host


def session_or_active(session: Any) -> Any:
    session = session or _active_session()
    if not hasattr(session, "createDataFrame"):
        raise ConfigError(
            f"spark= takes a SparkSession, not {session!r}. Give other settings by keyword."
        )
    return session


def _active_session() -> Any:
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()
    except Exception:
        raise ConfigError(
            "There is no active Spark session. Create one first, for example with "
            "SparkSession.builder.master('local[*]').getOrCreate(), or pass it as spark=."
        ) from None


def _jobs_of(session: Any) -> SparkJobs:
    if (context := context_of(session)) is None:
        from ray_on_spark_server.spark.connect_jobs import ConnectJobs

        return ConnectJobs(session)
    from ray_on_spark_server.spark.classic_jobs import ClassicJobs

    return ClassicJobs(context)


def _refuse_old_connect(session: Any) -> None:
    """Before Spark 4.0, a client cannot list settings, and a server takes no resource profile."""
    import pyspark

    def require(what: str, version: str, fix: str) -> None:
        if (major := re.match(r"\d+", version)) and int(major[0]) < 4:
            raise ConfigError(
                f"Over Spark Connect, a Ray cluster needs Spark 4.0 or later, and {what} is "
                f"{version}. {fix}, or use a classic session (master= in place of remote=)."
            )

    require("this PySpark client", pyspark.__version__, "Install 'pyspark[connect]>=4.0'")
    require("the server", session.version, "Upgrade the server")


def _resolve(name: str) -> str:
    try:
        found = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot resolve the driver's host {name!r}: {error}. "
            "Pass head_host= with an address that executors can reach."
        ) from None
    return str(min(found, key=lambda it: it[0] != socket.AF_INET)[4][0])


def _is_local(address: str) -> bool:
    with socket.socket(family_of(address)) as trial:
        try:
            trial.bind((address, 0))
        except OSError:
            return False
    return True
