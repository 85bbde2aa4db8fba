"""Reads what runs on the workers, in a thread of its own. No decision of the loop rests on it.

The one reader of Ray. Only `poll` waits for it, in a thread of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ray_on_spark_server.nodes import JOINED, Node, Reason, Slot, State
from ray_on_spark_server.registry.registry import Registry

from ..errors import RayOnSparkError
from ..node.head import cordons
from ..node.head.proxy import CordonCall, DrainCall
from ..sizing.plan import ON_WORKER
from . import timings
from .load import Load, Tallies
from .periodic import Pace
from .state import ClusterState, HeadView, RayView, Reading


class HeadUnavailable(RayOnSparkError):
    """The head did not answer."""


class Head(Protocol):
    def view(self) -> HeadView:
        """Does not wait."""

    def look(
        self, drains: list[DrainCall], deaths_of: list[str], gates: CordonCall
    ) -> Mapping[str, Any]:
        """What `HeadProxy.look` returns. Raises HeadUnavailable."""


class RayReader:
    def __init__(
        self,
        head: Head,
        registry: Registry,
        tell: Callable[[str, str], None],
        pace: Pace,
        wake_loop: Callable[[], object],
        clock: Callable[[], float],
    ) -> None:
        self.view = RayView(Reading(None, clock()))
        self._head = head
        self._registry = registry
        self._tell = tell
        self._pace = pace
        self._wake_loop = wake_loop
        self._clock = clock
        self._lock = threading.Lock()
        self._drains: dict[str, DrainCall] = {}
        self._deaths_of: dict[str, None] = {}
        self._seconds_between_looks = float("inf")
        self._calls = itertools.count()
        self._orders_given: dict[str, tuple[int, str]] = {}

    def drain(self, node: Node, only_if_idle: bool, why: str) -> None:
        assert node.ray_node_id
        with self._lock:
            self._drains[node.node_id] = (node.node_id, node.ray_node_id, only_if_idle, why)
        self._pace.wake()

    def ask_about_death(self, node: Node) -> None:
        with self._lock:
            self._deaths_of[node.node_id] = None
        self.hurry()

    def hurry(self) -> None:
        if not self.view.load.error:  # each failure wakes the loop, which would ask again
            self._pace.wake()

    def watch(self, seconds_between_looks: float) -> None:
        before, self._seconds_between_looks = self._seconds_between_looks, seconds_between_looks
        if seconds_between_looks < before:
            self.hurry()

    def send_cordon_changes(self) -> None:
        """Passes on what has changed in the registry."""
        if self._cordon_orders(self._registry.nodes()) != self._orders_given:
            self.hurry()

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
            news = self._head.look(drains, deaths_of, (next(self._calls), self._orders_given))
            self._take_in(news, began)
            self._take_in_cordons(news["cordon_answers"], nodes)
            if self._orders_given.items() - before.items():
                self._pace.soon(timings.current().ray_read_after_cordon)
            else:
                self._pace.soon(self._seconds_between_looks)
        except Exception as error:
            text = str(error) if isinstance(error, HeadUnavailable) else repr(error)
            self.view = dataclasses.replace(self.view, load=self._failed(text), deaths={})
        self._wake_loop()

    def _take_in(self, news: Mapping[str, Any], began: float) -> None:
        for node_id, only_if_idle, accepted in news["drain_answers"]:
            self._registry.drain_answered(node_id, only_if_idle, accepted)
        for death, error in news["autoscaler_deaths"]:
            message = f"Ray's autoscaler {death} and is being restarted. {error}"
            self._tell("autoscaler_restarted", message.strip())
        if news["error"]:
            load = self._failed(news["error"])
        else:
            load = Reading(Load.read(news["load"]), now := self._clock(), took=now - began)
        self.view = RayView(load, news["broken_parts"], news["deaths"], news["has_cordons"])

    def _take_in_cordons(
        self, answers: Mapping[str, tuple[int, str, str]], nodes: list[Node]
    ) -> None:
        for node in nodes:
            if answer := answers.get(node.ray_node_id or ""):
                number, verdict, kept_by = answer
                clear = None if verdict == cordons.CLOSING else verdict == cordons.CLEAR
                self._registry.cordon_answered(node.node_id, number, clear, kept_by)

    def _cordon_orders(self, nodes: list[Node]) -> dict[str, tuple[int, str]]:
        """A drained raylet starts nothing anyway, and would not leave from behind a cordon."""
        manners = {Reason.IDLE: cordons.IF_IDLE, Reason.SHARE: cordons.AFTER_TASKS}
        return {
            it.ray_node_id: (
                it.sharing.cordon_order,
                manners[it.sharing.reason] if it.slot is Slot.LEAVING else cordons.REGARDLESS,
            )
            for it in nodes
            if it.ray_node_id
            and not (it.is_parked and self._clock() < it.sharing.uncordoned_until)
            and (it.slot is Slot.LEAVING or (it.slot is not Slot.HOLDING and not it.drained))
        }

    def _failed(self, error: str) -> Reading[Load]:
        return dataclasses.replace(self.view.load, error=error)


WORKERS_PER_INVENTORY = 100


class InventoryReader:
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
        if workers := _most_in_question(self._cluster_state()):
            with contextlib.suppress(HeadUnavailable):  # the reader of Ray tells of that
                tallies = self._take(workers, ON_WORKER)
        self._latest = self._clock(), tallies


def _most_in_question(cluster: ClusterState) -> list[str]:
    """Draining workers, then busy ones, each oldest first."""
    load = cluster.ray_load or Load()
    nodes = sorted(
        cluster.nodes(*JOINED),
        key=lambda it: (it.state is not State.DRAINING, bool(load.idle_seconds(it.ray_node_id))),
    )
    return [it.ray_node_id for it in nodes[:WORKERS_PER_INVENTORY] if it.ray_node_id]
