"""The one record of worker nodes. It decides; it starts no thread and calls neither engine."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping

from .backoff import Backoff
from .nodes import LISTED, TRANSITIONS, Cause, Ending, GroupLimits, Node, State, WakeupAddress
from .wire import CheckIn, Instruction

HISTORY_LIMIT = 200
_REMEMBERED_REQUESTS = 1000
# The shortest interval, and the most check-ins a second from all nodes. A node that is up can
# take its time: a wake-up brings orders, and it sees for itself when the head is gone.
_PACE_UNTIL_UP = (2.0, 80)
_PACE_WHEN_UP = (5.0, 30)
_WITH_JOB = tuple(state for state in State if state not in (State.HELD, State.ENDED))
# What is assumed when Ray removes a node for no known reason, as it does one that dies booting.
_GUESSES = (Cause.NO_DEMAND, Cause.OUTDATED)


class Refused(Exception):
    """A create call that cannot be granted. Nothing was created."""


class Registry:
    def __init__(
        self,
        cluster_id: str,
        groups: Mapping[str, GroupLimits],
        *,
        wake_task: Callable[[WakeupAddress], None] = lambda wakeup: None,
        on_change: Callable[[Node], None] = lambda node: None,
        clock: Callable[[], float] = time.monotonic,
        history_limit: int = HISTORY_LIMIT,
    ) -> None:
        """`wake_task` and `on_change` are called under the lock, and must not block."""
        self._job_prefix = f"ray-on-spark-{cluster_id}-"
        self._groups = dict(groups)
        self._wake_task = wake_task
        self._on_change = on_change
        self._clock = clock
        self._history_limit = history_limit
        self._changed = threading.Condition()
        self._live: dict[str, Node] = {}
        self._history: OrderedDict[str, Node] = OrderedDict()
        self._requests: OrderedDict[str, list[str]] = OrderedDict()
        self._numbers = itertools.count(1)
        self._backoff = {group: Backoff() for group in groups}
        self._slot_limit: int | None = None
        self._lending = False
        self._closed = self._at_once = False

    # Reading

    def nodes(self, *states: State, group: str | None = None) -> list[Node]:
        """Live nodes, oldest first."""
        with self._changed:
            return [_copy(node) for node in self._select(*states, group=group)]

    def listing(self) -> list[dict[str, str | None]]:
        """Only text, which the garbage collector ignores: it would pause a large reply."""
        with self._changed:
            return [
                {
                    "node_id": node.node_id,
                    "spark_job_group_id": node.spark_job_group_id,
                    "group": node.group,
                    "state": node.state.value,
                    "host": node.host,
                    "ray_node_id": node.ray_node_id,
                }
                for node in self._live.values()
            ]

    def is_empty(self) -> bool:
        with self._changed:
            return not self._live

    def find(self, node_id: str) -> Node | None:
        with self._changed:
            node = self._live.get(node_id) or self._history.get(node_id)
            return node and _copy(node)

    def find_by_job_group(self, spark_job_group_id: str) -> Node | None:
        node = self.find(spark_job_group_id.removeprefix(self._job_prefix))
        return node if node and node.spark_job_group_id == spark_job_group_id else None

    def history(self) -> list[Node]:
        with self._changed:
            return [_copy(node) for node in self._history.values()]

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, timeout))

    # Limits

    def set_maximum(self, group: str, max_nodes: int) -> None:
        with self._changed:
            self._groups[group] = dataclasses.replace(self._groups[group], max_nodes=max_nodes)

    def limit_slots(self, slot_limit: int | None) -> None:
        with self._changed:
            self._slot_limit = slot_limit

    def set_lending(self, lending: bool) -> None:
        with self._changed:
            self._lending = lending

    def refuse_new_nodes(self, at_once: bool) -> None:
        """With `at_once`, nodes that stop from now on do not tell the head."""
        with self._changed:
            self._closed, self._at_once = True, at_once

    # A node's life

    def create(self, group: str, count: int, request_id: str) -> list[tuple[str, str]]:
        """All or nothing: Ray would wait ten minutes for the rest of a partial grant."""
        with self._changed:
            if request_id not in self._requests:
                self._check_room(group, count)
                self._requests[request_id] = [self._add(group) for _ in range(count)]
                if len(self._requests) > _REMEMBERED_REQUESTS:
                    self._requests.popitem(last=False)
            return [(name, self._job_prefix + name) for name in self._requests[request_id]]

    def release(self) -> list[Node]:
        """Queue the held nodes that may go now. The caller submits their Spark jobs."""
        with self._changed:
            slots_taken = sum(self._groups[n.group].slots for n in self._select(*_WITH_JOB))
            released = []
            for node in self._select(State.HELD):
                node.held_because = self._why_held(node, slots_taken)
                if not node.held_because:
                    slots_taken += self._groups[node.group].slots
                    self._move(node, State.QUEUED)
                    released.append(_copy(node))
            return released

    def check_in(self, call: CheckIn, address: str) -> Instruction:
        with self._changed:
            shortest, per_second = _PACE_WHEN_UP if call.ray_node_id else _PACE_UNTIL_UP
            interval = max(shortest, len(self._live) / per_second)
            node = self._live.get(call.node_id)
            if node is None or node.state in (State.HELD, State.STOPPING):
                return Instruction(action="stop", interval=interval, at_once=self._at_once)
            node.attempts.setdefault(call.attempt, (address, call.wakeup_port))
            if node.state is State.QUEUED:
                node.host, node.host_cores = call.host, call.host_cores
                self._move(node, State.STARTING)
            if node.state is State.STARTING:
                self._admit()
            # A retry or a speculative copy waits: by succeeding it would kill the original.
            if call.attempt != node.owner:
                return Instruction(action="wait", interval=interval)
            self._note(node, call)
            return Instruction(
                action="run" if node.may_boot else "wait",
                interval=interval,
                send_logs=node.wants_logs,
            )

    def drain(self, node_id: str, ending: Ending) -> None:
        with self._changed:
            node = self._live.get(node_id)
            if node and node.state is State.RUNNING:
                node.ending = ending
                self._move(node, State.DRAINING)

    def stop(self, node_id: str, ending: Ending) -> None:
        """The first cause stands, except that a failure overrules a drain, and what the node
        itself says of a failure overrules what Ray could see of it.
        """
        with self._changed:
            node = self._live.get(node_id)
            if node is None:
                return
            if node.state is State.STOPPING:
                if ending.failed and ending.log_tail:
                    self._correct(node, ending)
                return
            if node.ending is None or ending.failed:
                node.ending = ending
            if ending.failed:
                self._backoff[node.group].failed(self._clock(), node.created_at)
            self._move(node, State.ENDED if node.state is State.HELD else State.STOPPING)
            for wakeup in node.attempts.values():
                self._wake_task(wakeup)
            if node.may_boot:
                self._admit()

    def job_ended(self, node_id: str, ending: Ending) -> None:
        with self._changed:
            self.stop(node_id, ending)
            if node := self._live.get(node_id):
                self._move(node, State.ENDED)

    def note_cleared(self, node_id: str) -> None:
        with self._changed:
            if node := self._live.get(node_id) or self._history.get(node_id):
                node.cleared = True
                self._changed.notify_all()

    def ask_for_logs(self) -> None:
        with self._changed:
            for node in self._select(State.STARTING, State.RUNNING, State.DRAINING):
                if node.may_boot and node.owner:
                    node.wants_logs = True
                    self._wake_task(node.attempts[node.owner])

    # Under the lock

    def _select(self, *states: State, group: str | None = None) -> list[Node]:
        return [
            node
            for node in self._live.values()
            if (not states or node.state in states) and group in (None, node.group)
        ]

    def _check_room(self, group: str, count: int) -> None:
        if self._closed:
            raise Refused("The cluster is closing.")
        if group not in self._groups:
            raise Refused(f"No worker group {group!r}. The groups: {', '.join(self._groups)}.")
        listed, maximum = len(self._select(*LISTED, group=group)), self._groups[group].max_nodes
        if listed + count > maximum:
            raise Refused(
                f"Group {group!r} has {listed} nodes; {count} more would pass its maximum of "
                f"{maximum}."
            )

    def _add(self, group: str) -> str:
        node_id, now = f"{group}-{next(self._numbers)}", self._clock()
        self._live[node_id] = Node(node_id, group, self._job_prefix + node_id, now, now)
        return node_id

    def _why_held(self, node: Node, slots_taken: int) -> str:
        if self._lending:
            return "its slot is lent to Spark"
        if self._clock() < self._backoff[node.group].until:
            return "backing off after failures"
        limit = self._slot_limit
        if limit is not None and slots_taken + self._groups[node.group].slots > limit:
            return f"Ray may take {limit} of Spark's slots and has {slots_taken}"
        return ""

    def _note(self, node: Node, call: CheckIn) -> None:
        node.heard_at, node.problems = self._clock(), tuple(call.problems)
        node.spilled_bytes, node.spill_folder = call.spilled_bytes, call.spill_folder
        if call.log_tail is not None:
            node.log_tail, node.wants_logs = call.log_tail, False
            self._changed.notify_all()
        if call.ray_node_id and node.may_boot and node.state is State.STARTING:
            node.ray_node_id = call.ray_node_id
            self._move(node, State.RUNNING)
            self._admit()

    def _correct(self, node: Node, own_account: Ending) -> None:
        assert node.ending
        if node.ending.cause in _GUESSES:
            self._backoff[node.group].failed(self._clock(), node.created_at)
            node.ending = own_account
        elif node.ending.failed and not node.ending.log_tail:
            node.ending = own_account

    def _admit(self) -> None:
        """Bound the boots on each host by its cores: beyond that, they only time each other out."""
        starting = self._select(State.STARTING)
        booting = Counter(node.host for node in starting if node.may_boot)
        for node in starting:
            has_its_slots = len(node.attempts) >= self._groups[node.group].tasks
            if not node.may_boot and has_its_slots and booting[node.host] <= node.host_cores:
                node.may_boot = True
                booting[node.host] += 1
                self._wake_task(next(iter(node.attempts.values())))

    def _move(self, node: Node, state: State) -> None:
        if state not in TRANSITIONS[node.state]:
            raise AssertionError(f"{node.node_id} cannot go from {node.state} to {state}")
        node.state, node.state_since = state, self._clock()
        if state is State.ENDED:
            self._history[node.node_id] = self._live.pop(node.node_id)
            if len(self._history) > self._history_limit:
                self._history.popitem(last=False)
        self._on_change(_copy(node))
        self._changed.notify_all()


def _copy(node: Node) -> Node:
    twin = object.__new__(Node)  # several times faster than copy.copy, which large listings feel
    twin.__dict__.update(node.__dict__, attempts=dict(node.attempts))
    return twin
