"""The handle of a running cluster."""

from __future__ import annotations

import logging

from .config.model import check_wait
from .driver.runtime import Runtime
from .errors import StartupError
from .reporting.events import Event
from .reporting.status import ClusterStatus
from .reporting.usage import ClusterUsage
from .sizing.plan import ClusterPlan

_log = logging.getLogger("ray_on_spark")


class RayCluster:
    """A Ray cluster in a Spark application. `start_cluster` makes one."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def name(self) -> str:
        return self._runtime.name

    @property
    def address(self) -> str:
        """For `ray.init(address=...)`. In this process a bare `ray.init()` does the same."""
        return self._runtime.addresses.gcs

    @property
    def client_address(self) -> str:
        """The `ray://` address. Just after the start, this waits for the client server."""
        if error := self._runtime.wait_for_services().get("client server"):
            raise StartupError(f"Ray's client server did not start: {error}")
        return self._runtime.addresses.client

    @property
    def dashboard_link(self) -> str | None:
        """None without a dashboard. Just after the start, this waits for it."""
        if self._runtime.addresses.dashboard is None or self.is_shutdown:
            return None
        if error := self._runtime.wait_for_services().get("dashboard"):
            _log.warning("Ray's dashboard did not start: %s", error)
            return None
        return self._runtime.addresses.dashboard

    @property
    def status_page_link(self) -> str:
        """Whoever has this link can read the cluster's status, and change nothing."""
        return self._runtime.addresses.status_page

    @property
    def job_server_url(self) -> str:
        return self._runtime.addresses.job_server

    @property
    def autoscaler_metrics_url(self) -> str:
        """Where Ray's autoscaler serves its Prometheus metrics."""
        return self._runtime.addresses.autoscaler_metrics

    @property
    def plan(self) -> ClusterPlan:
        return self._runtime.plan

    @property
    def is_shutdown(self) -> bool:
        return self._runtime.lifetime.why_closed is not None

    def scale(self, n: int, *, group: str | None = None, force: bool = False) -> None:
        """Keep exactly `n` workers in a group. Returns at once; see `wait_for_workers`.

        Waiting workers go first, then idle ones. A busy one finishes its work, unless `force`.
        """
        self.adapt(minimum=n, maximum=n, group=group, force=force)

    def adapt(
        self,
        *,
        minimum: int | None = None,
        maximum: int | None = None,
        group: str | None = None,
        force: bool = False,
    ) -> None:
        """Autoscale a group between new bounds. One that is left out moves only if it must."""
        self._runtime.adapt(group, minimum, maximum, force)

    def wait_for_workers(
        self, n_workers: int, timeout: float | str | None = None, *, group: str | None = None
    ) -> None:
        """Block until at least that many workers are running, or raise `WorkerTimeoutError`."""
        seconds = check_wait(timeout, group, self.plan.groups)
        self._runtime.wait_for_workers(n_workers, seconds, group)

    def status(self) -> ClusterStatus:
        """Demand, nodes, what keeps them, and Spark's slots. It also works after the end."""
        return self._runtime.status_with_census()

    def usage(self) -> ClusterUsage:
        """What the workers have cost: time held against time used. It also works after the end."""
        return self._runtime.usage()

    def events(self) -> list[Event]:
        """The last 10,000 events, oldest first."""
        return self._runtime.events()

    def get_logs(self) -> dict[str, str]:
        """The ends of the logs of the head's parts, of each worker, and of each failed worker."""
        return self._runtime.logs()

    def close(self) -> None:
        """Stop everything, and return when nothing is left. Safe to repeat."""
        self._runtime.lifetime.close()

    shutdown = close

    def __enter__(self) -> RayCluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self.is_shutdown:
            how = "failed" if self._runtime.lifetime.failed else "closed"
            return f"<RayCluster {self.name}: {how}>"
        running = self._runtime.running_workers()
        return f"<RayCluster {self.name} at {self.address}, workers: {running}>"

    def _repr_html_(self) -> str:
        from .console.html import card

        status = self.status()
        sections = {key: it for key, it in status._sections().items() if key != "Nodes"}
        if self.is_shutdown:
            return card(status._title(), sections)
        links = {"Ray dashboard": status.dashboard_link, "Status page": self.status_page_link}
        return card(status._title(), {"Address": [self.address], **sections}, links)
