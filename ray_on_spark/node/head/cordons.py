"""Cordons, which keep a worker's raylet from starting work that needs a CPU or a GPU.

The driver cordons a worker before it gives the worker's slots to Spark, and lifts the cordon when
the worker has them back. The raylet stays up meanwhile, and keeps its objects.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..ray_compat.raylet import COMPUTE, CREDIT, ComputeUsage, Raylet, is_only_compute

# The modes of an order
IF_IDLE = "if idle"  # refuse if any CPU or GPU is in use
AFTER_TASKS = "after its tasks"  # wait for running tasks, but refuse if the wait may be endless
REGARDLESS = "regardless"  # never refuse: the worker no longer has its slots

# The states in an answer
CLOSING = "closing"  # some work still holds a CPU or a GPU
CLEAR = "clear"  # no work holds one, and none can start
REFUSED = "refused"  # the order's mode does not allow waiting for what is running

_WAITING_TASK = "a task that waits for other tasks"
_TINY_AMOUNT = 0.001
_NAMES_SHOWN = 3
_SECONDS_BETWEEN_ANSWERS = 0.5
_SECONDS_AFTER_AN_ERROR = 0.5


class Order(NamedTuple):
    """The driver's request to cordon one worker."""

    number: int  # repeated in the answer, so that the driver can ignore a stale one
    mode: str


_IN_PROGRESS = Order(-1, "")  # equals no real order, so half-done work is finished or undone


class Answer(NamedTuple):
    """How far a cordon has got with an order."""

    number: int
    state: str
    kept_by: str = ""  # what holds the CPUs or GPUs, in words for the user


class Cordon:
    """The cordon of one worker. It works by reserving all of the raylet's CPUs and GPUs.

    A thread carries out the latest order, and keeps `answer` up to date. The answer is CLOSING
    while work is still running, and ends as CLEAR or REFUSED. Even after a refusal, the
    reservations stay until the driver withdraws the order, or the raylet starts draining.

    A raylet refuses to reserve CPUs that are in use, so those are reserved on credit. One call
    reserves a negative amount and then the real amount, and the negative one is then cancelled.
    That leaves the raylet in debt, with fewer than zero free CPUs. No new task can start, and each
    task that ends pays back a part. `ray_compat/raylet.py` says what a reservation is.
    """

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
        self._order: Order | None = None  # the latest
        self._done: Order | None = None  # the last one that was carried out in full
        self._held: dict[str, Any] = {}  # reservations, by resource
        self._to_cancel: list[Any] = []  # reservations that may exist, in cancelling order
        self._in_use: Mapping[str, float] = self._total
        self._is_working = self._is_dropped = self._may_owe = False
        self._lock = threading.Lock()

    @property
    def is_lifted(self) -> bool:
        with self._lock:
            return self._order is None and not self._is_working

    def follow(self, order: Order | None) -> None:
        """Sets the order to carry out, without waiting. None lifts the cordon."""
        with self._lock:
            self._order = order
            if order != self._done and not self._is_working:
                self._is_working = True
                threading.Thread(target=self._carry_out_orders, daemon=True).start()

    def drop(self) -> None:
        """Ends the thread and the connection, once the cordon is lifted or the node is dead."""
        self._is_dropped = True
        self._raylet.close()

    def hide_from(self, node: dict[str, Any]) -> None:
        """Corrects the GCS's view of the node, in which the reservations look like work."""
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

    def _carry_out_orders(self) -> None:
        last_error = ""
        while True:
            with self._lock:
                order = self._order
                if self._is_dropped or order == self._done:
                    self._is_working = False
                    return
            self._done = _IN_PROGRESS
            try:
                self._cancel_pending()
                if order is None:
                    self._lift()
                self._done = order if order is None or self._apply(order) else _IN_PROGRESS
            except Exception as error:  # retried until Ray declares the node dead
                if type(error).__name__ != last_error and not self._is_dropped:
                    traceback.print_exc()
                last_error = type(error).__name__
                time.sleep(_SECONDS_AFTER_AN_ERROR)

    def _lift(self) -> None:
        self._to_cancel += self._held.values()
        self._held, self._may_owe = {}, False
        self._cancel_pending()

    def _apply(self, order: Order) -> bool:
        """Reserves, and waits for a final answer. Returns False if the order changes first."""
        began, answered_at = time.monotonic(), float("-inf")
        while self._order == order:
            if "CPU" not in self._held:
                self._take("CPU")
            has_all = "CPU" in self._held and self._has_no_debt() and self._take_gpus()
            now = time.monotonic()
            if has_all or now - answered_at >= _SECONDS_BETWEEN_ANSWERS:
                answered_at, self.answer = now, self._answer(order, has_all)
                if self.answer.state != CLOSING:
                    return True
            if "CPU" not in self._held and CREDIT.is_available():
                self._take("CPU", on_credit=True)
            time.sleep(min(0.25, max(0.01, (now - began) / 50)))
        return False

    def _answer(self, order: Order, has_all: bool) -> Answer:
        """`has_all` says that every CPU and GPU is reserved, with no debt."""
        usage = self._raylet.compute_usage()
        self._in_use = usage.tasks + usage.lasting
        if usage.is_draining:
            self._lift()
        if not self._in_use and (has_all or (usage.is_draining and usage.is_all_free)):
            return Answer(order.number, CLEAR)
        kept_by = self._describe(usage)
        is_waiting = self._has_a_waiting_task(usage)
        # The cordon would leave the other CPUs idle for as long as the actor lives.
        has_spare_cpus = usage.lasting and usage.lasting["CPU"] < self._total["CPU"]
        if order.mode != REGARDLESS and (is_waiting or has_spare_cpus or order.mode == IF_IDLE):
            return Answer(order.number, REFUSED, kept_by or (_WAITING_TASK if is_waiting else ""))
        return Answer(order.number, CLOSING, kept_by)

    def _has_a_waiting_task(self, usage: ComputeUsage) -> bool:
        """Whether a task is blocked in `ray.get`: it is listed with a CPU, yet there is no debt.

        Ray frees such a task's CPU while it waits, and gives it back in spite of the cordon.
        """
        if not (usage.tasks["CPU"] and "CPU" in self._held and self._has_no_debt()):
            return False
        return bool(self._raylet.compute_usage().tasks["CPU"])  # unless it has ended since

    def _take(self, name: str, on_credit: bool = False) -> None:
        """Tries to reserve the whole of one resource."""
        if whole := self._reserve(name, self._total[name], on_credit):
            self._held[name] = whole
            self._may_owe |= on_credit
            self._to_cancel.remove(whole)
        self._cancel_pending()

    def _has_no_debt(self) -> bool:
        """The raylet never reports less than zero free, but in debt it refuses any reservation."""
        if self._may_owe and self._reserve("CPU", _TINY_AMOUNT, on_credit=True):
            self._may_owe = False
            self._cancel_pending()
        return not self._may_owe

    def _take_gpus(self) -> bool:
        """Tries to reserve the GPUs, if there are any. Returns whether everything is reserved."""
        if "GPU" in self._total and "GPU" not in self._held:
            self._take("GPU")
        return self._held.keys() == self._total.keys()

    def _reserve(self, name: str, amount: float, on_credit: bool) -> Any:
        """Returns the reservation, or None if the raylet refuses.

        It is listed for cancelling before the call, so that it is undone if the reply is lost.
        """
        # The negative one is always cancelled first: a raylet aborts if more is free than it has.
        amounts = (-amount, amount) if on_credit else (amount,)
        self._to_cancel = [self._raylet.reservation({name: it}) for it in amounts]
        if self._raylet.reserve(*self._to_cancel):
            return self._to_cancel[-1]
        self._to_cancel = []
        return None

    def _cancel_pending(self) -> None:
        while self._to_cancel:
            self._raylet.cancel(self._to_cancel[0])
            del self._to_cancel[0]

    def _describe(self, usage: ComputeUsage) -> str:
        if not usage.lasting:
            return ""
        try:
            names = self._names_of(usage)
        except Exception:
            traceback.print_exc()
            names = ["an actor or a placement group"]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        return ", ".join(names[:_NAMES_SHOWN]) + more


class Cordons:
    """The cordons of all workers, by Ray's node id."""

    def __init__(
        self, address_of: Callable[[str], str], names_of: Callable[[ComputeUsage], list[str]]
    ) -> None:
        self._address_of = address_of
        self._names_of = names_of
        self._cordons: dict[str, Cordon] = {}
        self._last_call = -1
        self._lock = threading.Lock()

    def follow(
        self, call: int, orders: Mapping[str, Order], nodes: dict[str, Any]
    ) -> dict[str, Answer]:
        """Passes on the driver's current orders, and returns the answers so far.

        A cordon without an order is lifted. `nodes` are the live nodes, and are corrected in place.
        `call` numbers the driver's calls, so that one which arrives late changes no order.
        """
        with self._lock:
            if call > self._last_call:
                self._last_call = call
                for name in (orders.keys() & nodes.keys()) - self._cordons.keys():
                    raylet = Raylet(self._address_of(name))
                    self._cordons[name] = Cordon(raylet, nodes[name], self._names_of)
                for name, cordon in list(self._cordons.items()):
                    cordon.follow(orders.get(name))
                    if name not in nodes or cordon.is_lifted:
                        self._cordons.pop(name).drop()
            for name in self._cordons.keys() & nodes.keys():
                self._cordons[name].hide_from(nodes[name])
            return {name: it.answer for name, it in self._cordons.items() if it.answer}
