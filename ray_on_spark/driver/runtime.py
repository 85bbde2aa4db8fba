"""A started cluster, as the rest of the package sees it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ray_on_spark_server.nodes import Slot, State

from ..config.model import ClusterConfig
from ..reporting.events import Event
from ..reporting.reporter import Reporter
from ..reporting.status import ClusterStatus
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

    def job_groups_without_slots(self) -> list[str]:
        """The Spark job groups of the workers that have asked for slots, and still lack some."""
        return [
            it.spark_job_group_id
            for it in self._operations.registry.nodes()
            if it.slot is Slot.RETURNING
            or (it.state in (State.QUEUED, State.STARTING) and not it.may_boot)
        ]

    def work_without_slots(self, seconds: float) -> None:
        """Lets the parked workers that Ray needs start tasks for that long, without slots."""
        self._operations.registry.lift_cordons(seconds)

    def running_workers(self) -> int:
        return len(self._operations.registry.nodes(State.RUNNING))

    def usage(self) -> ClusterUsage:
        return self._operations.usage()

    def events(self) -> list[Event]:
        return self._reporter.events()

    def logs(self) -> dict[str, str]:
        return self._operations.logs()

    def adapt(
        self, group: str | None, minimum: int | None, maximum: int | None, force: bool
    ) -> None:
        self._operations.adapt(group, minimum, maximum, force)

    def wait_for_workers(self, wanted: int, timeout: float | None, group: str | None) -> None:
        self._waiter.wait_for_workers(wanted, timeout, group)

    def wait_for_services(self) -> dict[str, str]:
        """Starts the dashboard and the client server now, and returns the errors of either."""
        self.lifetime.require_open()
        while (errors := self._operations.head.start_services(within=0)) is None:
            self.lifetime.closed.wait(0.1)
            self.lifetime.require_open()
        return errors

    def disconnect_ray(self) -> None:
        self._connection.disconnect()
