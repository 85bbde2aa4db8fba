"""A started cluster, as the rest of the package sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ray_on_spark_server.nodes import State
from ray_on_spark_server.registry.snapshot import Waits
from ray_on_spark_server.spark.jobs import SparkJobs
from ray_on_spark_server.wire import Adapt

from ..config.model import ClusterConfig
from ..reporting.events import Event
from ..reporting.pools import PoolMeter
from ..reporting.reporter import Reporter
from ..reporting.status import ClusterStatus
from ..reporting.transfers import Reads, TransferMeter
from ..reporting.usage import ClusterUsage
from ..sizing.plan import ClusterPlan
from .lifetime import Lifetime
from .operations import Operations
from .ray_session import DriverConnection
from .waiting import Waiter


@dataclass(frozen=True)
class Addresses:
    """Where the cluster's services listen. `gcs` and `client` are for `ray.init`."""

    gcs: str
    client: str
    job_server: str
    status_page: str
    autoscaler_metrics: str
    dashboard: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Runtime:
    """The only way to a cluster's parts from outside `driver/`. `RayCluster` wraps one."""

    name: str
    cluster_id: str
    spark: Any
    config: ClusterConfig
    plan: ClusterPlan
    addresses: Addresses
    lifetime: Lifetime
    tls_for_rows: str | None  # for transfers: a key and certificates as PEM, if they are encrypted
    _jobs: SparkJobs
    _operations: Operations
    _reporter: Reporter
    _waiter: Waiter
    _connection: DriverConnection

    def status(self) -> ClusterStatus:
        """Waits for new readings of Ray and Spark."""
        if self.lifetime.why_closed is None:
            self._operations.catch_up()
        return self._operations.status()

    def status_with_inventory(self) -> ClusterStatus:
        """Like `status`, but it also asks each worker what runs on it, to show to the user."""
        if self.lifetime.why_closed is not None:
            return self._operations.status()
        self._operations.catch_up()
        return self._operations.status(self._operations.take_inventory())

    def last_status(self) -> ClusterStatus:
        """Does not wait: the nodes are current, and each engine's load is its last reading."""
        return self._operations.status()

    def record_waits(self, waits: Waits) -> None:
        self._operations.registry.record_waits(waits)

    def spark_blocked_for(self) -> float:
        """The seconds for which Ray's workers have kept Spark from running any task."""
        return self._operations.spark_blocked_for()

    def can_add_cores(self) -> bool:
        """Whether the loop can start a task while Spark's own tasks have every slot."""
        return not self.plan.tasks_take_gpus and self._jobs.can_add_cores()

    def running_workers(self) -> int:
        return len(self._operations.registry.nodes(State.RUNNING))

    def pool_meter(self, name: str) -> PoolMeter:
        return self._operations.meter.pools.new(name)

    def transfer_meter(self, function: str) -> TransferMeter:
        """Records a transfer from now until its `end` or `stop`, or the end of a `with` block."""
        return self._operations.meter.transfers.begin(function)

    def read_meter(self, function: str) -> Reads:
        """Records transfers that tasks begin by asking for rows."""
        return self._operations.meter.transfers.reads(function)

    def usage(self) -> ClusterUsage:
        return self._operations.usage()

    def events(self) -> list[Event]:
        return self._reporter.events()

    def logs(self) -> dict[str, str]:
        return self._operations.logs()

    def adapt(self, call: Adapt) -> None:
        self._operations.adapt(call)

    def wait_for_workers(self, wanted: int, timeout: float | None, group: str | None) -> None:
        self._waiter.wait_for_workers(wanted, timeout, group)

    def wait_for_service(self, name: str) -> str:
        """Starts the dashboard or the client server now. Returns its error, or "" once it is up."""
        self.lifetime.require_open()
        while (error := self._operations.head.start_service(name)) is None:
            self.lifetime.closed.wait(0.1)
            self.lifetime.require_open()
        return error

    def disconnect_ray(self) -> None:
        self._connection.disconnect()
