"""Ends the user's connection to a closing cluster, so that their process survives the close."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from ..control import timings
from . import ray_compat
from .lifetime import ASKED_FOR, DID_NOT_START
from .operations import Operations
from .patches import closed_cluster

_SECONDS_TO_END_WORK = 5.0
_SECONDS_FOR_A_REPORT = 3.0
# A killed container reports nothing. Its silence is noticed first, and then Spark is asked.
_SECONDS_TO_MISS_A_CONTAINER = 5.0


class DriverConnection:
    """The connection that the user's `ray.init()` makes to one cluster, if they call it."""

    def __init__(self, name: str, address: str, operations: Operations) -> None:
        self._name = name
        self._address = address
        self._operations = operations
        self._head = operations.head
        self._registry = operations.registry
        self._lifetime = operations.lifetime
        # A notebook keeps the last error of any cell, which may be about an earlier cluster.
        self._id_of_earlier_error = id(getattr(sys, "last_value", None))

    def disconnect(self) -> None:
        ray_compat.disconnect(self._address, self._head.client_port)

    def wait_for_cause_of_error(self) -> None:
        """If Ray's error about a dead node has led to this close, waits to learn why it died.

        Ray's error does not say why, and comes a moment before the node's own report. A script
        that ends on that error would close the cluster before the cause has been logged.
        """
        exceptions = sys.modules.get("ray.exceptions")
        for error in () if self._lifetime.failed else _errors_in_flight():
            if id(error) == self._id_of_earlier_error:
                return
            if isinstance(error, getattr(exceptions, "LocalRayletDiedError", ())):
                return self._head.wait_for_exit(_SECONDS_FOR_A_REPORT)
            if isinstance(error, getattr(exceptions, "NodeDiedError", ())):
                return self._wait_for_end_of_worker(named_in=str(error))

    def leave(self) -> None:
        """Interrupts the user's calls to Ray and disconnects, while the head is still there."""
        lifetime, address = self._lifetime, self._address
        if exit_reason := self._head.exit_reason():  # the control loop has not seen it yet
            lifetime.mark_failed(exit_reason)
        if unasked := lifetime.why_closed not in (ASKED_FOR, DID_NOT_START):
            # The cause is logged first, since Ray may yet end this process.
            message = f"Ray cluster {self._name} is closing. {lifetime.why_closed}"
            self._operations.events.record("closing", message)
            lifetime.on_acknowledged(closed_cluster.stop_refusing)
        if lifetime.failed:
            self._registry.stop_all(at_once=True)  # disconnecting from a dead head takes a while
            closed_cluster.refuse_init(address, lifetime.closed_error)
            closed_cluster.skip_rays_excepthook()
        try:
            if ray_compat.is_driver_of(address):
                closed_cluster.interrupt_calls(lifetime.closed_error, in_every_thread=unasked)
                if not lifetime.failed and self._has_work():
                    self._end_work()
        finally:
            self.disconnect()

    def _wait_for_end_of_worker(self, named_in: str) -> None:
        """A worker's `failed` event is recorded when it leaves the registry's live nodes."""

        def has_ended() -> bool:
            nodes = self._registry.nodes()
            return not any(it.ray_node_id and it.ray_node_id in named_in for it in nodes)

        in_container = self._operations.observer.cluster_state().settings.plan.executors_container
        for_container = _SECONDS_TO_MISS_A_CONTAINER + timings.current().spark_reason_timeout
        self._registry.wait_for(has_ended, for_container if in_container else _SECONDS_FOR_A_REPORT)

    def _has_work(self) -> bool:
        self._operations.catch_up()
        load = self._operations.observer.cluster_state().ray_load
        return load is not None and load.is_in_use()

    def _end_work(self) -> None:
        """Stops the workers first: Ray exits a driver whose tasks fail while it disconnects."""
        self._registry.stop_all(at_once=False)
        self._registry.wait_for(self._registry.is_empty, _SECONDS_TO_END_WORK)


def _errors_in_flight() -> Iterator[BaseException]:
    """The exception that this thread is handling or that ended the script, and its causes."""
    error, seen = sys.exc_info()[1] or getattr(sys, "last_value", None), set[int]()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
