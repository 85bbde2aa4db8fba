"""The loop's client for Ray, which it reaches through the head proxy."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ray_on_spark_server.nodes import JOINED, CordonReport, Node, Opening, Reason, Slot, State
from ray_on_spark_server.registry.registry import Registry

from ..errors import RayOnSparkError
from ..node.head import cordons
from ..node.head.proxy import CordonCall, CordonOrder, DrainCall
from ..sizing.plan import ON_WORKER
from . import timings
from .load import Load, Tallies
from .periodic import Pace
from .state import ClusterState, HeadView, RayView, Reading

WORKERS_PER_INVENTORY = 100


class HeadUnavailable(RayOnSparkError):
    """The head did not answer."""


class Head(Protocol):
    def view(self) -> HeadView:
        """Returns without waiting."""

    def poll(
        self, drains: list[DrainCall], deaths_of: list[str], cordon_call: CordonCall
    ) -> Mapping[str, Any]:
        """What `HeadProxy.poll` returns. Raises HeadUnavailable."""


class RayReader:
    """Reads Ray's load, and delivers the loop's drains, cordons and questions in the same call.

    Only `poll` waits for Ray, and it runs in a thread of its own. The other methods leave something
    for the next poll. The latest result is in `view`.
    """

    def __init__(
        self,
        head: Head,
        registry: Registry,
        record_event: Callable[[str, str], None],
        pace: Pace,
        wake_loop: Callable[[], object],
        clock: Callable[[], float],
    ) -> None:
        self.view = RayView(Reading(None, clock()))
        self._head = head
        self._registry = registry
        self._record_event = record_event
        self._pace = pace
        self._wake_loop = wake_loop
        self._clock = clock
        self._lock = threading.Lock()
        self._drains: dict[str, DrainCall] = {}
        self._deaths_of: dict[str, None] = {}
        self._interval = float("inf")
        self._calls = itertools.count()
        self._orders_given: dict[str, CordonOrder] = {}

    def drain(self, node: Node, only_if_idle: bool, why: str) -> None:
        assert node.ray_node_id
        with self._lock:
            self._drains[node.node_id] = (node.node_id, node.ray_node_id, only_if_idle, why)
        self._pace.wake()

    def ask_about_death(self, node: Node) -> None:
        with self._lock:
            self._deaths_of[node.node_id] = None
        self.read_now()

    def read_now(self) -> None:
        if not self.view.load.error:  # a failed poll wakes the loop, so this would spin
            self._pace.wake()

    def watch(self, interval: float) -> None:
        """Sets the interval between polls. Infinity means the thread's usual pace."""
        before, self._interval = self._interval, interval
        if interval < before:
            self.read_now()

    def send_cordon_changes(self) -> None:
        """Polls now if the head does not have the cordons that the registry calls for."""
        if self._cordon_orders(self._registry.nodes()) != self._orders_given:
            self.read_now()

    def poll(self) -> None:
        began = self._clock()
        if self._head.view().node is None:
            self.view = RayView(Reading(None, began))
            return
        with self._lock:
            drains, self._drains = list(self._drains.values()), {}
            deaths_of, self._deaths_of = list(self._deaths_of), {}
        nodes = self._registry.nodes()
        before, self._orders_given = self._orders_given, self._cordon_orders(nodes)
        try:
            reply = self._head.poll(drains, deaths_of, (next(self._calls), self._orders_given))
            self._apply_reply(reply, began)
            self._apply_cordon_answers(reply["cordon_answers"], nodes)
            if self._orders_given.items() - before.items():
                self._pace.soon(timings.current().ray_read_after_cordon)
            else:
                self._pace.soon(self._interval)
        except Exception as error:
            text = str(error) if isinstance(error, HeadUnavailable) else repr(error)
            self.view = dataclasses.replace(self.view, load=self._failed(text), deaths={})
        self._wake_loop()

    def _apply_reply(self, reply: Mapping[str, Any], began: float) -> None:
        for node_id, only_if_idle, accepted in reply["drain_answers"]:
            self._registry.drain_answered(node_id, only_if_idle, accepted)
        for death, error in reply["autoscaler_deaths"]:
            message = f"Ray's autoscaler {death} and is being restarted. {error}"
            self._record_event("autoscaler_restarted", message.strip())
        if reply["error"]:
            load = self._failed(reply["error"])
        else:
            load = Reading(Load.read(reply["load"]), now := self._clock(), took=now - began)
        self.view = RayView(load, reply["broken_parts"], reply["deaths"], reply["has_cordons"])

    def _apply_cordon_answers(
        self, answers: Mapping[str, tuple[int, str, str, bool]], nodes: list[Node]
    ) -> None:
        for node in nodes:
            if answer := answers.get(node.ray_node_id or ""):
                number, state, kept_by, has_gpus = answer
                report = CordonReport(state != cordons.RESERVED, has_gpus)
                found = None if state == cordons.CLEAR else report
                refused = state == cordons.REFUSED
                self._registry.cordon_answered(node.node_id, number, found, kept_by, refused)

    def _cordon_orders(self, nodes: list[Node]) -> dict[str, CordonOrder]:
        """The order for each worker that is to be cordoned, by Ray's id.

        A parked worker that has been drained gets none. Its raylet starts nothing anyway, and would
        never exit while a cordon reserves its CPUs.
        """
        return {
            it.ray_node_id: _order_for(it)
            for it in nodes
            if it.ray_node_id
            and (it.slot is Slot.LEAVING or (it.slot is not Slot.HOLDING and not it.drained))
        }

    def _failed(self, error: str) -> Reading[Load]:
        return dataclasses.replace(self.view.load, error=error)


def _order_for(node: Node) -> CordonOrder:
    sharing, opening = node.sharing, node.sharing.opening or Opening(0)
    may_refuse = node.slot is Slot.LEAVING and sharing.reason is Reason.IDLE
    mode = cordons.IF_IDLE if may_refuse else cordons.REGARDLESS
    return sharing.cordon_order, mode, opening.cpus, opening.gpus


class InventoryReader:
    """Finds out on request what runs on the workers, in a thread of its own.

    It serves the status alone. No decision of the loop depends on it.
    """

    def __init__(
        self,
        take: Callable[[list[str], str], Tallies],
        cluster_state: Callable[[], ClusterState],
        clock: Callable[[], float],
    ) -> None:
        self._take = take
        self._cluster_state = cluster_state
        self._clock = clock
        self._is_wanted = False
        self._latest: tuple[float, Tallies] = (clock(), {})

    def want(self) -> None:
        self._is_wanted = True

    def latest(self) -> Tallies:
        taken_at, tallies = self._latest
        return tallies if self._clock() - taken_at <= timings.current().inventory_max_age else {}

    def poll(self) -> None:
        if not self._is_wanted:
            return
        self._is_wanted = False
        tallies: Tallies = {}
        if workers := _workers_to_list(self._cluster_state()):
            with contextlib.suppress(HeadUnavailable):  # `RayReader` reports that
                tallies = self._take(workers, ON_WORKER)
        self._latest = self._clock(), tallies


def _workers_to_list(cluster: ClusterState) -> list[str]:
    """Draining workers first, then busy ones, each oldest first."""
    load = cluster.ray_load or Load()
    nodes = sorted(
        cluster.nodes(*JOINED),
        key=lambda it: (it.state is not State.DRAINING, bool(load.idle_seconds(it.ray_node_id))),
    )
    return [it.ray_node_id for it in nodes[:WORKERS_PER_INVENTORY] if it.ray_node_id]
