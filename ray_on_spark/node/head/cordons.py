"""The head's gates: a closed one keeps a worker's raylet from starting work that needs a slot."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..ray_compat.raylet import COMPUTE, CREDIT, ComputeUsage, Raylet, is_only_compute

# How an order closes a gate: only an idle node's; after the running tasks; whatever is running.
IF_IDLE, AFTER_TASKS, REGARDLESS = "if idle", "after its tasks", "regardless"
CLOSING, CLEAR, REFUSED = "closing", "clear", "refused"
_WAITING_TASK = "a task that waits for other tasks"
_CRUMB = 0.001
_NAMES_SHOWN = 3
_SECONDS_BETWEEN_CENSUSES = 0.5
_SECONDS_AFTER_AN_ERROR = 0.5


class Order(NamedTuple):
    number: int  # an answer counts only for the order that it was given to
    manner: str


_UNDER_WAY = Order(-1, "")  # equal to no order, so that what was begun is finished or undone


class Answer(NamedTuple):
    number: int
    verdict: str
    kept_by: str = ""


class Cordon:
    """A thread of its own carries out the latest order. It never opens unless it is told to."""

    def __init__(
        self,
        raylet: Raylet,
        node: Mapping[str, Any],
        names_of: Callable[[ComputeUsage], list[str]],
    ) -> None:
        self.answer: Answer | None = None
        self._raylet = raylet
        self._names_of = names_of
        self._total = {name: it for name, it in node["total"].items() if name in COMPUTE}
        self._empty_since: float | None = time.monotonic() - node["idle_seconds"]
        self._order: Order | None = None
        self._done: Order | None = None
        self._held: dict[str, Any] = {}  # reservations, by resource
        self._unsettled: list[Any] = []  # those to cancel before anything else, in this order
        self._in_use: Mapping[str, float] = self._total
        self._is_working = self._is_dropped = self._may_owe = False
        self._lock = threading.Lock()

    @property
    def is_open(self) -> bool:
        with self._lock:
            return self._order is None and not self._is_working

    def follow(self, order: Order | None) -> None:
        with self._lock:
            self._order = order
            if order != self._done and not self._is_working:
                self._is_working = True
                threading.Thread(target=self._work, daemon=True).start()

    def drop(self) -> None:
        self._is_dropped = True
        self._raylet.close()

    def leave_out_of(self, node: dict[str, Any]) -> None:
        """Corrects what the GCS says of the node to what it would say without this gate."""
        if not (held := list(self._held)):
            return
        for name in held:
            node["available"][name] = max(0, self._total[name] - self._in_use.get(name, 0))
        now, is_clear = time.monotonic(), not any(self._in_use.values())
        if is_clear and (node["idle_seconds"] or is_only_compute(node["activity"])):
            self._empty_since = self._empty_since or now
            node["idle_seconds"] = now - self._empty_since
        elif is_clear or self.answer:
            self._empty_since = None

    def _work(self) -> None:
        last_error = ""
        while True:
            with self._lock:
                order = self._order
                if self._is_dropped or order == self._done:
                    self._is_working = False
                    return
            self._done = _UNDER_WAY
            try:
                self._settle()
                if order is None:
                    self._open()
                self._done = order if order is None or self._close(order) else _UNDER_WAY
            except Exception as error:  # tried again, until Ray gives the node up
                if type(error).__name__ != last_error and not self._is_dropped:
                    traceback.print_exc()
                last_error = type(error).__name__
                time.sleep(_SECONDS_AFTER_AN_ERROR)

    def _open(self) -> None:
        self._unsettled += self._held.values()
        self._held, self._may_owe = {}, False
        self._settle()

    def _close(self, order: Order) -> bool:
        """False if another order came first."""
        began, counted_at = time.monotonic(), float("-inf")
        while self._order == order:
            if "CPU" not in self._held:
                self._take("CPU")
            has_all = "CPU" in self._held and self._is_level() and self._has_the_gpus()
            now = time.monotonic()
            if has_all or now - counted_at >= _SECONDS_BETWEEN_CENSUSES:
                counted_at, self.answer = now, self._judge(order, has_all)
                if self.answer.verdict != CLOSING:
                    return True
            if "CPU" not in self._held and CREDIT.is_available():
                self._take("CPU", on_credit=True)
            time.sleep(min(0.25, max(0.01, (now - began) / 50)))
        return False

    def _judge(self, order: Order, has_all: bool) -> Answer:
        occupants = self._raylet.occupants()
        self._in_use = occupants.tasks + occupants.lasting
        if occupants.is_draining:
            self._open()
        if not self._in_use and (has_all or (occupants.is_draining and occupants.is_all_free)):
            return Answer(order.number, CLEAR)
        kept_by = self._describe(occupants)
        is_waiting = self._has_a_waiting_task(occupants)
        # Closing would idle the other CPUs for as long as an actor lives.
        has_room = occupants.lasting and occupants.lasting["CPU"] < self._total["CPU"]
        if order.manner != REGARDLESS and (is_waiting or has_room or order.manner == IF_IDLE):
            return Answer(order.number, REFUSED, kept_by or (_WAITING_TASK if is_waiting else ""))
        return Answer(order.number, CLOSING, kept_by)

    def _has_a_waiting_task(self, occupants: ComputeUsage) -> bool:
        """Ray lends out its CPU meanwhile, and gives it back whatever the gate says."""
        if not (occupants.tasks["CPU"] and "CPU" in self._held and self._is_level()):
            return False
        return bool(self._raylet.occupants().tasks["CPU"])  # unless it has ended since

    def _take(self, name: str, on_credit: bool = False) -> None:
        """On credit, what is free falls below zero, and each task that ends pays a part back."""
        if whole := self._reserve(name, self._total[name], on_credit):
            self._held[name] = whole
            self._may_owe |= on_credit
            self._unsettled.remove(whole)
        self._settle()

    def _is_level(self) -> bool:
        """Whether nothing is owed. The raylet shows no amount below zero, but refuses by it."""
        if self._may_owe and self._reserve("CPU", _CRUMB, on_credit=True):
            self._may_owe = False
            self._settle()
        return not self._may_owe

    def _has_the_gpus(self) -> bool:
        if "GPU" in self._total and "GPU" not in self._held:
            self._take("GPU")
        return self._held.keys() == self._total.keys()

    def _reserve(self, name: str, amount: float, on_credit: bool) -> Any:
        # The credit is always cancelled first: a raylet aborts if more is free than it has.
        amounts = (-amount, amount) if on_credit else (amount,)
        self._unsettled = [self._raylet.reservation({name: it}) for it in amounts]
        if self._raylet.reserve(*self._unsettled):
            return self._unsettled[-1]
        self._unsettled = []
        return None

    def _settle(self) -> None:
        while self._unsettled:
            self._raylet.cancel(self._unsettled[0])
            del self._unsettled[0]

    def _describe(self, occupants: ComputeUsage) -> str:
        if not occupants.lasting:
            return ""
        try:
            names = self._names_of(occupants)
        except Exception:
            traceback.print_exc()
            names = ["an actor or a placement group"]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return ", ".join(names[:_NAMES_SHOWN]) + more


class Cordons:
    def __init__(
        self, address_of: Callable[[str], str], names_of: Callable[[ComputeUsage], list[str]]
    ) -> None:
        self._address_of = address_of
        self._names_of = names_of
        self._gates: dict[str, Cordon] = {}
        self._last_call = -1
        self._lock = threading.Lock()

    def follow(
        self, call: int, orders: Mapping[str, Order], nodes: dict[str, Any]
    ) -> dict[str, Answer]:
        """Everything goes by Ray's node ids. A gate without an order opens.

        `nodes` are the live ones, and are corrected in place. A call that was overtaken by a later
        one changes no order.
        """
        with self._lock:
            if call > self._last_call:
                self._last_call = call
                for name in (orders.keys() & nodes.keys()) - self._gates.keys():
                    raylet = Raylet(self._address_of(name))
                    self._gates[name] = Cordon(raylet, nodes[name], self._names_of)
                for name, gate in list(self._gates.items()):
                    gate.follow(orders.get(name))
                    if name not in nodes or gate.is_open:
                        self._gates.pop(name).drop()
            for name in self._gates.keys() & nodes.keys():
                self._gates[name].leave_out_of(nodes[name])
            return {name: it.answer for name, it in self._gates.items() if it.answer}
