"""What a cluster does for the user's own `ray.init()`: explains Ray's errors, and disconnects."""

from __future__ import annotations

import contextlib
import threading

from ray_on_spark_server.nodes import Node, Slot, State

from ..control import timings
from . import patches
from .lifetime import ASKED_FOR, DID_NOT_START
from .operations import Operations

_SECONDS_TO_END_WORK = 5.0
_SECONDS_FOR_A_REPORT = 3.0
_SECONDS_TO_HEAR_OF_A_CONTAINER = 5.0  # nothing is left to report it


class DriverConnection:
    def __init__(self, name: str, address: str, operations: Operations) -> None:
        self._name = name
        self._address = address
        self._operations = operations
        self._head = operations.head
        self._registry = operations.registry
        self._lifetime = operations.lifetime
        self._patches = contextlib.ExitStack()
        self._lock = threading.Lock()
        self._is_adapted = False

    def adapt_ray(self) -> None:
        """As soon as the user has imported it. Explanations outlast a failed cluster."""
        with self._lock:
            if self._is_adapted or self._lifetime.why_closed or not patches.is_imported():
                return
            self._is_adapted = True
            patches.warn_of_losses()
            self._patches.enter_context(patches.safe_shutdown())
            self._patches.enter_context(patches.without_infeasible_notice(self._address))
            self._patches.enter_context(
                patches.without_false_hang_warning(self._address, self._can_get_cpus)
            )
            patches.explain_raylet_death(self._address, self._head.cause_of_death)
            patches.explain_node_death(self._failure_named_in)

    def disconnect(self) -> None:
        patches.disconnect(self._address, self._head.client_port)

    def leave(self) -> None:
        """The first thing that a closing cluster does."""
        lifetime, registry, address = self._lifetime, self._registry, self._address
        with self._lock:
            self._patches.close()
        if exit_reason := self._head.exit_reason():  # too late for the loop to see
            lifetime.turn_out_failed(exit_reason)
        if not (lifetime.failed or any(it.failed for it in registry.nodes() + registry.history())):
            patches.stop_explaining()
        if unasked := lifetime.why_closed not in (ASKED_FOR, DID_NOT_START):
            # At once, since Ray may yet end this process.
            message = f"Ray cluster {self._name} is closing. {lifetime.why_closed}"
            self._operations.events.record("closing", message)
            lifetime.on_acknowledged(patches.stop_refusing)
        if lifetime.failed:
            registry.stop_all(at_once=True)  # disconnecting from a dead head takes Ray a while
            patches.refuse_to_replace(address, lifetime.closed_error)
        with contextlib.ExitStack() as meanwhile:
            try:
                if patches.is_driver_of(address):
                    patches.interrupt_calls(lifetime.closed_error, in_every_thread=unasked)
                    if not lifetime.failed and self._has_work():
                        meanwhile.enter_context(patches.hushed())
                        self._end_work()
            finally:
                self.disconnect()

    def _can_get_cpus(self) -> bool:
        """From a worker that is parked, on its way or yet to be asked for."""
        bounds = self._registry.snapshot().bounds
        most = sum(it.max_nodes for it in bounds.groups.values())
        holding = sum(it.slot is Slot.HOLDING for it in self._registry.nodes(State.RUNNING))
        return holding < min(most, bounds.max_nodes or most)

    def _has_work(self) -> bool:
        self._operations.catch_up()
        load = self._operations.observer.cluster_state().ray_load
        return load is not None and load.is_in_use()

    def _end_work(self) -> None:
        """Disconnecting would end it too, but Ray exits a driver that hears of that halfway."""
        self._registry.stop_all(at_once=False)
        self._registry.wait_for(self._registry.is_empty, _SECONDS_TO_END_WORK)

    def _failure_named_in(self, text: str) -> str:
        """Of the worker whose Ray id is in `text`. Its report comes a moment after Ray's."""
        registry = self._registry

        def named(nodes: list[Node]) -> list[Node]:
            return [it for it in nodes if it.ray_node_id and it.ray_node_id in text]

        in_container = self._operations.observer.cluster_state().settings.plan.executors_container
        for_container = _SECONDS_TO_HEAR_OF_A_CONTAINER + timings.current().spark_reason_timeout
        patience = for_container if in_container else _SECONDS_FOR_A_REPORT
        registry.wait_for(lambda: not named(registry.nodes()), patience)
        found = named(registry.nodes() + registry.history())
        return found[0].describe_failure() if found and found[0].failed else ""
