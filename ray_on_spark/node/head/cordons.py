"""Cordons, which keep a worker's raylet from starting work that needs a CPU or a GPU.

The driver cordons a worker before it gives the worker's slots to Spark, and lifts the cordon when
the worker has them back. The raylet stays up meanwhile, and keeps its objects.
"""

from __future__ import annotations

import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..ray_compat.raylet import COMPUTE, CREDIT, ComputeUsage, Raylet, is_only_compute

# The modes of an order
IF_IDLE = "if idle"  # refuse if a task is running
REGARDLESS = "regardless"

# The states in an answer
CLOSING = "closing"  # a task is running, or can still start
RESERVED = "reserved"  # only actors, placement groups and blocked tasks hold CPUs or GPUs
CLEAR = "clear"  # nothing holds one, and nothing can start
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
    open_cpus: int = 0  # so many are left for Ray to use
    open_gpus: bool = False


_IN_PROGRESS = Order(-1, "")  # equals no real order, so half-done work is finished or undone


class Answer(NamedTuple):
    """How far a cordon has got with an order."""

    number: int
    state: str
    kept_by: str = ""  # what has reserved CPUs or GPUs, in words for the user
    has_gpus: bool = False  # the cordon could not reserve them all


class Cordon:
    """The cordon of one worker. It works by reserving all of the raylet's CPUs and GPUs.

    A thread carries out the latest order, and keeps `answer` up to date. Only CLEAR and REFUSED
    are final. Even after a refusal, the reservations stay until the driver withdraws the order, or
    the raylet starts draining. Each CPU has a reservation of its own, so that some can be opened.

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
        self._held: dict[str, list[Any]] = {name: [] for name in self._total}  # reservations
        self._blocked_cpus = 0.0  # of tasks that wait in `ray.get`
        self._names: tuple[object, str] = (None, "")  # the ids last looked up, and their names
        self._to_cancel: list[Any] = []  # reservations that may exist, in cancelling order
        self._in_use: Mapping[str, float] = Counter(self._total)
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
        if not (held := [name for name, it in self._held.items() if it]):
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
        for name in self._held:
            self._release_all_but(name, 0)

    def _apply(self, order: Order) -> bool:
        """Reserves, and waits for a final answer. Returns False if the order changes first."""
        began, answered_at = time.monotonic(), float("-inf")
        cpus = max(0, round(self._total["CPU"]) - order.open_cpus)
        self._release_all_but("CPU", cpus)
        if order.open_gpus and "GPU" in self._held:
            self._release_all_but("GPU", 0)
        while self._order == order:
            has_cpus = self._take_cpus(cpus)
            is_all_free = has_cpus and self._has_no_debt() and self._take_gpus(order)
            now = time.monotonic()
            may_be_clear = is_all_free and not (order.open_cpus or self._blocked_cpus)
            if may_be_clear or now - answered_at >= _SECONDS_BETWEEN_ANSWERS:
                answered_at, self.answer = now, self._answer(order, cpus)
                if self.answer.state in (CLEAR, REFUSED):
                    return True
            if not has_cpus and self._take_cpus_in_use(cpus):
                answered_at = float("-inf")
            time.sleep(min(0.25, max(0.01, (now - began) / 50)))
        return False

    def _answer(self, order: Order, cpus: int) -> Answer:
        """`cpus` is how many the cordon is to hold."""
        held = len(self._held["CPU"])
        is_in_debt = not self._has_no_debt()
        usage = self._raylet.compute_usage()
        self._in_use = usage.tasks + usage.lasting
        if usage.is_draining:
            self._lift()
        # Ray frees the CPUs of a task that waits in `ray.get`, but still lists them as the task's.
        taken = self._total["CPU"] - usage.free_cpus - held - usage.lasting["CPU"]
        blocked = self._blocked_cpus if is_in_debt else usage.tasks["CPU"] - max(0.0, taken)
        self._blocked_cpus = max(0.0, min(blocked, usage.tasks["CPU"]))
        has_tasks = usage.tasks["CPU"] - self._blocked_cpus > _TINY_AMOUNT or usage.tasks["GPU"]
        is_reserved = usage.lasting or self._blocked_cpus > _TINY_AMOUNT
        is_closed = held >= cpus or usage.free_cpus < 1
        has_gpus = bool(self._in_use["GPU"]) or not (usage.is_draining or self._take_gpus(order))
        if usage.is_draining:
            is_closed, is_clear = True, usage.is_all_free
        else:
            is_clear = held >= cpus and not (is_in_debt or has_gpus or order.open_cpus)
        if is_clear and not self._in_use:
            return Answer(order.number, CLEAR)
        if order.mode == IF_IDLE and (has_tasks or not is_reserved):
            state = REFUSED
        else:
            state = RESERVED if is_reserved and is_closed and not has_tasks else CLOSING
        return Answer(order.number, state, self._describe(usage), has_gpus)

    def _take_cpus(self, count: int, on_credit: bool = False) -> bool:
        """Tries to have so many reserved, and returns whether they are."""
        if (missing := count - len(self._held["CPU"])) > 0:
            self._held["CPU"] += self._reserve("CPU", [1] * missing, on_credit)
        return len(self._held["CPU"]) >= count

    def _take_cpus_in_use(self, count: int) -> bool:
        """Without credit, it takes those that actors leave free. Returns whether it got any."""
        before = len(self._held["CPU"])
        if CREDIT.is_available():
            self._take_cpus(count, on_credit=True)
        elif self.answer and self.answer.kept_by:
            while (more := len(self._held["CPU"]) + 1) <= count and self._take_cpus(more):
                pass
        return len(self._held["CPU"]) > before

    def _take_gpus(self, order: Order) -> bool:
        """Tries to reserve the GPUs, if there are any to be reserved. Returns whether they are."""
        if "GPU" not in self._total or order.open_gpus:
            return True
        if not self._held["GPU"]:
            self._held["GPU"] = self._reserve("GPU", [self._total["GPU"]], on_credit=False)
        return bool(self._held["GPU"])

    def _has_no_debt(self) -> bool:
        """The raylet never reports less than zero free, but in debt it refuses any reservation."""
        if self._may_owe and (probe := self._reserve("CPU", [_TINY_AMOUNT], on_credit=True)):
            self._may_owe = False
            self._to_cancel += probe
            self._cancel_pending()
        return not self._may_owe

    def _reserve(self, name: str, amounts: list[float], on_credit: bool) -> list[Any]:
        """Returns the reservations, or none if the raylet refuses.

        They are listed for cancelling until the end, so that they are undone if a reply is lost.
        """
        made = [self._raylet.reservation({name: it}) for it in amounts]
        # The negative one is always cancelled first: a raylet aborts if more is free than it has.
        credit = [self._raylet.reservation({name: -sum(amounts)})] if on_credit else []
        self._to_cancel = credit + made
        is_made = self._raylet.reserve(*self._to_cancel)
        if is_made and credit:
            self._may_owe = True
            self._raylet.cancel(credit[0])
        self._to_cancel = []
        return made if is_made else []

    def _release_all_but(self, name: str, count: int) -> None:
        held = self._held[name]
        self._held[name] = held[:count]
        self._to_cancel += held[count:]
        self._cancel_pending()

    def _cancel_pending(self) -> None:
        while self._to_cancel:
            self._raylet.cancel(self._to_cancel[0])
            del self._to_cancel[0]

    def _describe(self, usage: ComputeUsage) -> str:
        if not usage.lasting:
            return _WAITING_TASK if self._blocked_cpus > _TINY_AMOUNT else ""
        ids = frozenset([*usage.actor_ids, *usage.group_ids])
        if ids != self._names[0]:
            self._names = ids, self._look_up(usage)
        return self._names[1]

    def _look_up(self, usage: ComputeUsage) -> str:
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
