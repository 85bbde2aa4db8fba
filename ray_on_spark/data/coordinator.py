"""Where Spark's and Ray's tasks reach the driver about a transfer: one port for each cluster."""

import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ray_on_spark.data import leases
from ray_on_spark.data.deadlocks import DeadlockResolver
from ray_on_spark.data.remote.protocol import messages
from ray_on_spark.data.remote.protocol.channel import Access, Channel
from ray_on_spark.data.remote.protocol.credentials import Credentials
from ray_on_spark.data.remote.protocol.listener import Listener
from ray_on_spark.data.transfer import LOST_BLOCKS, POLL_SECONDS, WorkerWatch, why_gone
from ray_on_spark.driver.runtime import Runtime
from ray_on_spark.errors import TransferError
from ray_on_spark.node import ports
from ray_on_spark.reporting.status import ClusterStatus

_STATUS_SECONDS = 0.25
_CPUS_FOR_EACH_SENDER = 8
_QUERY_BLOCKS_RECOMPUTATION = (
    "and the job that computes them again has sent none while this task waited. It may need this "
    "query's slots, which this Spark can free only by failing it. Run the query again."
)


class Handler(Protocol):
    def serve(self, channel: Channel) -> None:
        """Runs in a thread of its own. The caller is told of any exception but an OSError."""


class Coordinator:
    """It holds a topic only for as long as something else does."""

    def __init__(self, cluster: Runtime) -> None:
        self.cluster = cluster
        self.deadlocks = DeadlockResolver(cluster)
        self._access = Access(
            key=secrets.token_bytes(32),
            tls=cluster.tls_for_rows,
            ports=ports.share(cluster.config.port_range, "transfers"),
        )
        self._handlers: weakref.WeakValueDictionary[str, Handler] = weakref.WeakValueDictionary()
        self._sender_limits: dict[str, threading.Semaphore] = {}
        self._status = time.monotonic(), cluster.last_status()
        host = cluster.addresses.gcs.rpartition(":")[0].strip("[]")
        self._listener = Listener(host, self._access, self._serve)

    def close(self) -> None:
        self._listener.close()

    def credentials(self, function: str, handler: Handler) -> Credentials:
        name = secrets.token_hex(16)
        self._handlers[name] = handler
        setting = leases.closed_reason_setting(self.cluster)
        return Credentials(function, self._listener.address, self._access, name, setting)

    def status(self) -> ClusterStatus:
        """Recent, and cheap enough for every task to ask."""
        if time.monotonic() - self._status[0] > _STATUS_SECONDS:
            self._status = time.monotonic(), self.cluster.last_status()
        return self._status[1]

    def sender_limit_at(self, ray_node_id: str) -> threading.Semaphore:
        """Ray starts a process for each task that takes no CPU, so few may run on a node."""
        if ray_node_id not in self._sender_limits:
            nodes = (it for it in self.status().nodes if it.ray_node_id == ray_node_id)
            cpus = sum(it.resources["CPU"].total for it in nodes if "CPU" in it.resources)
            limit = threading.Semaphore(1 + int(cpus) // _CPUS_FOR_EACH_SENDER)
            self._sender_limits.setdefault(ray_node_id, limit)
        return self._sender_limits[ray_node_id]

    def _serve(self, channel: Channel) -> None:
        hello = channel.receive(messages.Hello)
        channel.wait_at_most(None)  # either engine may compute for any time
        try:
            if (handler := self._handlers.get(hello.handler_id)) is None:
                channel.discard_next()  # the task's introduction, which the handler would have read
                raise TransferError(
                    "These rows cannot be had any more: the driver has dropped the DataFrame or "
                    "Dataset that they came from. Keep it for as long as they are in use."
                )
            handler.serve(channel)
        except OSError:
            raise
        except Exception as error:
            channel.send(messages.Failure(why_gone(self.cluster, "A transfer") or str(error)))
            # Closing with a request unread would reset the connection, and the failure be lost.
            channel.discard_next()


class Session:
    """A Spark task at the desk."""

    def __init__(
        self, coordinator: Coordinator, channel: Channel, function: str, task: messages.SparkTask
    ) -> None:
        self._coordinator = coordinator
        self._channel = channel
        self._function = function
        self._task = task

    def wait(self, until: Callable[[float], Any], may_need_slot: Callable[[], Any]) -> None:
        """`until` is given a time limit. What it waits for `may_need_slot` that this task has."""
        coordinator, began, is_requeued = self._coordinator, time.monotonic(), False
        watch = WorkerWatch(coordinator.cluster, self._function)
        while not until(POLL_SECONDS):
            if self._channel.has_hung_up():
                raise ConnectionError("the Spark task has ended")
            watch.check(coordinator.status())
            is_due = (
                not is_requeued
                and time.monotonic() - began > coordinator.deadlocks.seconds_before_requeue()
            )
            if is_due and may_need_slot():
                if coordinator.deadlocks.must_fail(began):
                    raise TransferError(
                        f"{self._function}: {LOST_BLOCKS}, {_QUERY_BLOCKS_RECOMPUTATION}"
                    )
                is_requeued = coordinator.deadlocks.requeue(
                    self._task.attempt_id, self._task.stage_id
                )


_coordinators_lock = threading.Lock()
_coordinators: dict[Runtime, Coordinator] = {}


def coordinator_of(cluster: Runtime) -> Coordinator:
    with _coordinators_lock:
        if cluster not in _coordinators:
            _coordinators[cluster] = Coordinator(cluster)
            cluster.lifetime.on_close(lambda: _coordinators.pop(cluster).close())
        return _coordinators[cluster]
