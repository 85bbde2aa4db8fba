"""Where Spark's and Ray's tasks reach the driver about a transfer: one port for each cluster."""

import contextlib
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from ray_on_spark.data import leases
from ray_on_spark.data.deadlocks import SlotQueue
from ray_on_spark.data.remote.protocol.channel import Access, Channel
from ray_on_spark.data.remote.protocol.credentials import Ticket
from ray_on_spark.data.remote.protocol.listener import Listener
from ray_on_spark.data.transfer import LOST_BLOCKS, POLL_SECONDS, WorkerWatch, why_gone
from ray_on_spark.driver.runtime import Runtime
from ray_on_spark.errors import TransferError
from ray_on_spark.node import ports
from ray_on_spark.reporting.status import ClusterStatus

_STATUS_SECONDS = 0.25
_CPUS_FOR_EACH_SENDER = 8
_IN_THE_WAY = (
    "and the job that computes them again has sent none while this task waited. It may need this "
    "query's slots, which this Spark can free only by failing it. Run the query again."
)


class Topic(Protocol):
    def attend(self, channel: Channel, request: dict[str, Any]) -> None:
        """Runs in a thread of its own. The caller is told of any exception but an OSError."""


class Desk:
    """It holds a topic only for as long as something else does."""

    def __init__(self, cluster: Runtime) -> None:
        self.cluster = cluster
        self.slot_queue = SlotQueue(cluster)
        self._access = Access(
            key=secrets.token_bytes(32),
            tls=cluster.tls_for_rows,
            ports=ports.share(cluster.config.port_range, "transfers"),
        )
        self._topics: weakref.WeakValueDictionary[str, Topic] = weakref.WeakValueDictionary()
        self._turns: dict[str, threading.Semaphore] = {}
        self._status = time.monotonic(), cluster.last_status()
        host = cluster.addresses.gcs.rpartition(":")[0].strip("[]")
        self._listener = Listener(host, self._access, self._serve)

    def close(self) -> None:
        self._listener.close()

    def ticket(self, function: str, topic: Topic) -> Ticket:
        name = secrets.token_hex(16)
        self._topics[name] = topic
        notice = leases.notice_setting(self.cluster)
        return Ticket(function, self._listener.address, self._access, name, notice)

    def status(self) -> ClusterStatus:
        """Recent, and cheap enough for every task to ask."""
        if time.monotonic() - self._status[0] > _STATUS_SECONDS:
            self._status = time.monotonic(), self.cluster.last_status()
        return self._status[1]

    def turns_at(self, ray_node_id: str) -> threading.Semaphore:
        """Ray starts a process for each task that takes no CPU, so few may run on a node."""
        if ray_node_id not in self._turns:
            nodes = (it for it in self.status().nodes if it.ray_node_id == ray_node_id)
            cpus = sum(it.resources["CPU"].total for it in nodes if "CPU" in it.resources)
            turns = threading.Semaphore(1 + int(cpus) // _CPUS_FOR_EACH_SENDER)
            self._turns.setdefault(ray_node_id, turns)
        return self._turns[ray_node_id]

    def _serve(self, channel: Channel) -> None:
        request = channel.receive()
        channel.wait_at_most(None)  # either engine may compute for any time
        try:
            if (topic := self._topics.get(request["topic"])) is None:
                raise TransferError(
                    "These rows cannot be had any more: the driver has dropped the DataFrame or "
                    "Dataset that they came from. Keep it for as long as they are in use."
                )
            topic.attend(channel, request)
        except OSError:
            raise
        except Exception as error:
            channel.send(error=why_gone(self.cluster, "A transfer") or str(error))
            with contextlib.suppress(ValueError):
                channel.receive()  # closing with a question unread would discard the answer


class Visitor:
    """A Spark task at the desk."""

    def __init__(
        self, desk: Desk, channel: Channel, function: str, request: dict[str, Any]
    ) -> None:
        self._desk = desk
        self._channel = channel
        self._function = function
        self._ids = request["task"], request["stage"]

    def wait(self, until: Callable[[float], Any], may_need_slot: Callable[[], Any]) -> None:
        """`until` is given a time limit. What it waits for `may_need_slot` that this task has."""
        desk, began, has_given_way = self._desk, time.monotonic(), False
        watch = WorkerWatch(desk.cluster, self._function)
        while not until(POLL_SECONDS):
            if self._channel.has_hung_up():
                raise ConnectionError("the Spark task has ended")
            watch.check(desk.status())
            is_due = not has_given_way and time.monotonic() - began > desk.slot_queue.patience()
            if is_due and may_need_slot():
                if desk.slot_queue.must_fail(began):
                    raise TransferError(f"{self._function}: {LOST_BLOCKS}, {_IN_THE_WAY}")
                has_given_way = desk.slot_queue.give_way(*self._ids)


_opening = threading.Lock()
_desks: dict[Runtime, Desk] = {}


def desk_of(cluster: Runtime) -> Desk:
    with _opening:
        if cluster not in _desks:
            _desks[cluster] = Desk(cluster)
            cluster.lifetime.on_close(lambda: _desks.pop(cluster).close())
        return _desks[cluster]
