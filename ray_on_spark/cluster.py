"""The user's handle of a running cluster, and the function that launches one."""

from __future__ import annotations

import logging
from typing import Any

from .config.changes import checked_changes
from .config.model import ClusterConfig, check_wait
from .driver.active import Launched
from .driver.cluster_spec import Mode
from .driver.records import metrics_url_of
from .driver.runtime import Runtime
from .driver.startup import start
from .errors import StartupError
from .node.head.services import CLIENT_SERVER, DASHBOARD
from .reporting.events import Event
from .reporting.status import ClusterStatus
from .reporting.usage import ClusterUsage
from .sizing.plan import ClusterPlan

_log = logging.getLogger("ray_on_spark")


def launch(spark: Any, config: ClusterConfig, mode: Mode | None = None) -> Launched:
    """Starts a cluster and makes it the active one. Every way to start one ends here."""
    return start(spark, config, mode or Mode(), RayCluster)


class RayCluster:
    """A Ray cluster that this process started in a Spark application.

    `start_cluster` returns one. If you use it in a `with` statement, the cluster closes at the end
    of the block.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def name(self) -> str:
        """The name that the Spark UI shows, and by which `attach` finds the cluster."""
        return self._runtime.name

    @property
    def address(self) -> str:
        """The address for `ray.init(address)`. In this process, `ray.init()` uses it too."""
        return self._runtime.addresses.gcs

    @property
    def client_address(self) -> str:
        """The `ray://` address for Ray Client.

        Just after the start, reading this waits until Ray's client server is up.
        """
        if error := self._runtime.wait_for_service(CLIENT_SERVER):
            raise StartupError(f"Ray's client server did not start: {error}")
        return self._runtime.addresses.client

    @property
    def dashboard_link(self) -> str | None:
        """The URL of Ray's dashboard, or None if the cluster has no dashboard.

        Reading this starts the dashboard if nothing has yet, and waits until it is up.
        """
        if self._runtime.addresses.dashboard is None or self.is_shutdown:
            return None
        if error := self._runtime.wait_for_service(DASHBOARD):
            _log.warning("Ray's dashboard did not start: %s", error)
            return None
        return self._runtime.addresses.dashboard

    @property
    def status_page_link(self) -> str:
        """The URL of the status page.

        It contains a read-only key: whoever has the link can see the status, but change nothing.
        """
        return self._runtime.addresses.status_page

    @property
    def metrics_url(self) -> str:
        """The URL of the cluster's own Prometheus metrics, with the status page's read-only key."""
        return metrics_url_of(self.status_page_link)

    @property
    def job_server_url(self) -> str:
        """The URL of the job server, which Ray's autoscaler calls to start and stop workers."""
        return self._runtime.addresses.job_server

    @property
    def autoscaler_metrics_url(self) -> str:
        """The URL at which Ray's autoscaler serves its Prometheus metrics."""
        return self._runtime.addresses.autoscaler_metrics

    @property
    def plan(self) -> ClusterPlan:
        """The plan that the cluster started with. `scale` and `adapt` do not change it."""
        return self._runtime.plan

    @property
    def is_shutdown(self) -> bool:
        """Whether the cluster has closed or failed."""
        return self._runtime.lifetime.why_closed is not None

    def scale(self, n: int, *, group: str | None = None, force: bool = False) -> None:
        """Keep exactly `n` workers in a group.

        This returns at once; `wait_for_workers` waits for the workers. When the group shrinks,
        workers that have not started yet go first, then idle ones. A busy worker finishes its work
        before it stops.

        Args:
            n: The number of workers.
            group: The name of the worker group. It is needed only if the cluster has several.
            force: Stop busy workers without waiting for their work.
        """
        self.adapt(minimum=n, maximum=n, group=group, force=force)

    def adapt(
        self,
        *,
        minimum: int | None = None,
        maximum: int | None = None,
        group: str | None = None,
        force: bool = False,
        ray_share: float | None = None,
        reserve_for_spark: int | None = None,
    ) -> None:
        """Autoscale a group between new bounds, or change how slots are shared. It returns at once.

        Args:
            minimum: The fewest workers. If you leave it out, the present minimum stays, unless it
                must be lowered to the new maximum.
            maximum: The most workers. If you leave it out, the present maximum stays, unless it
                must be raised to the new minimum.
            group: The name of the worker group. It is needed only if the cluster has several.
            force: Stop busy workers above the maximum without waiting for their work.
            ray_share: Ray's new share of the slots while both engines want more, from 0 to 1.
            reserve_for_spark: The new number of slots that Ray leaves to Spark. Workers that no
                longer fit finish their work and stop. Lowering it does not raise the maximum.
        """
        changes = checked_changes(group, minimum, maximum, force, ray_share, reserve_for_spark)
        self._runtime.adapt(changes)

    def wait_for_workers(
        self, n_workers: int, timeout: float | str | None = None, *, group: str | None = None
    ) -> None:
        """Wait until at least `n_workers` workers are running.

        Args:
            n_workers: The number of workers to wait for. Parked workers count as running.
            timeout: Seconds, or text such as "2m". Default: no limit.
            group: Count only the workers of this group. Default: all workers.

        Raises:
            WorkerTimeoutError: Too few workers were running when the time ran out.
        """
        seconds = check_wait(timeout, group, self.plan.groups)
        self._runtime.wait_for_workers(n_workers, seconds, group)

    def status(self) -> ClusterStatus:
        """Return a snapshot of the nodes, the pending work and Spark's slots.

        This also works after the cluster has closed or failed.
        """
        return self._runtime.status_with_inventory()

    def usage(self) -> ClusterUsage:
        """Return what the workers have cost: the time that they held and the time that they used.

        This also works after the cluster has closed or failed.
        """
        return self._runtime.usage()

    def events(self) -> list[Event]:
        """Return the last 10,000 events, oldest first."""
        return self._runtime.events()

    def get_logs(self) -> dict[str, str]:
        """Return the last lines of the logs, by the name of the worker or the head's process.

        Workers that have failed are included.
        """
        return self._runtime.logs()

    def close(self) -> None:
        """Stop the cluster, and return when its processes and files are gone.

        It is safe to call this more than once. `shutdown()` is another name for it.
        """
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
