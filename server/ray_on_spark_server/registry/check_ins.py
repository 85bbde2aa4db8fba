"""What a task or a agent tells when it checks in, and what it is told to do."""

from __future__ import annotations

from collections import Counter

from ..nodes import JOINED, Node, Slot, State
from ..wire import CheckIn, Instruction
from .bounds import Bounds, fit_on_one_executor
from .slot_table import SlotTable

# Where a task cannot be sent to one executor, it gets there by chance. But it may never.
MISSES_THAT_FAIL_A_CLAIM = 10
_ALWAYS_ELSEWHERE = "Spark keeps starting its task on other executors."


class CheckIns(SlotTable):
    """The part of `Registry` that answers them."""

    _bounds: Bounds
    _at_once: bool

    def ask_for_logs(self) -> None:
        with self._changed:
            for node in self.nodes(State.STARTING, *JOINED):
                if node.may_boot and node.owner:
                    self._update(node, wants_logs=True)
                    self._wake_task(node.attempts[node.owner])

    def check_in(self, call: CheckIn, address: str) -> Instruction:
        with self._changed:
            timings, count = self._timings(), len(self._live)
            if call.ray_node_id:
                interval = max(
                    timings.running_check_in_interval, count / timings.running_check_ins_per_second
                )
                quiet = min(
                    timings.longest_idle_check_in_interval,
                    count / timings.idle_check_ins_per_second,
                )
            else:
                interval = max(
                    timings.starting_check_in_interval,
                    count / timings.starting_check_ins_per_second,
                )
                quiet = 0.0
            node = self._live.get(call.node_id)
            if node and node.unexplained:
                return Instruction(action="wait", interval=interval)
            if node is None or not self._has_use_for(node, call):
                return Instruction(action="stop", interval=interval, at_once=self._at_once)
            if call.attempt not in node.attempts:
                attempts = {**node.attempts, call.attempt: (address, call.wakeup_port)}
                node = self._update(node, attempts=attempts)
            # A retry or a speculative copy waits: by succeeding it would kill the original.
            is_owner = call.attempt == node.owner
            if is_owner:
                self._note(node, call, max(interval, quiet))
            if node.state not in JOINED:
                self._admit()
            node = self._live[call.node_id]
            return Instruction(
                action="run" if is_owner and node.may_boot else "wait",
                interval=interval,
                idle_interval=quiet,
                send_logs=is_owner and node.wants_logs,
                epoch=node.epoch,
                parked=node.is_parked,
            )

    # Under the lock

    def _note(self, node: Node, call: CheckIn, interval: float) -> None:
        node = self._update(
            node,
            heard_at=self._clock(),
            check_in_interval=interval,
            problems=tuple(call.problems),
            spilled_bytes=call.spilled_bytes,
            spill_folder=call.spill_folder,
        )
        if call.log_tail is not None:
            node = self._update(node, log_tail=call.log_tail, wants_logs=False)
            self._changed.notify_all()
        if node.state is State.QUEUED:
            place = {"host": call.host, "host_cores": call.host_cores, "executor": call.executor}
            self._move(node, State.STARTING, **place)
        elif call.ray_node_id and node.may_boot and node.state is State.STARTING:
            self._move(
                node, State.RUNNING, ray_node_id=call.ray_node_id, got_slots_at=self._clock()
            )
        if call.slot_socket:
            self._note_slots(
                self._update(self._live[node.node_id], slot_socket=call.slot_socket), call
            )

    def _note_slots(self, node: Node, call: CheckIn) -> None:
        if call.epoch != node.epoch:
            return
        if call.lost_slot:
            self._lost_slots(node)
        elif call.has_slots and node.slot is Slot.RETURNING:
            self._got_slots(node)
        elif node.is_parked and call.has_queue != node.has_queue:
            self._update(node, has_queue=call.has_queue)
            self._wake_loop()

    def _has_use_for(self, node: Node, call: CheckIn) -> bool:
        """A task in the wrong place takes its job's whole request with it."""
        if node.state in (State.HELD, State.STOPPING):
            return False
        if call.attempt == node.owner:
            return True
        if call.epoch != node.epoch:
            return False
        if node.slot is Slot.RETURNING and not node.claim.executor:
            node = node.but(misses=node.misses + 1)
            problem = "" if node.misses % MISSES_THAT_FAIL_A_CLAIM else _ALWAYS_ELSEWHERE
            self._withdraw(node, problem, pause=self._timings().pause_after_failed_claim)
            return False
        if node.slot is Slot.RETURNING or not (node.may_boot or self._may_start(node, call)):
            self._withdraw(node, pause=self._timings().pause_after_failed_claim)
            return False
        return True

    def _may_start(self, node: Node, call: CheckIn) -> bool:
        """On the task's executor. Spark's slots bound its workers only while all hold theirs."""
        if node.executor:
            return call.executor == node.executor or node.claim.tasks == 1
        there = [it for it in self._live.values() if it.executor and it.executor == call.executor]
        groups = self._bounds.groups
        return all(it.slot is Slot.HOLDING for it in there) or fit_on_one_executor(
            groups[it.group].footprint for it in (node, *there)
        )

    def _admit(self) -> None:
        """Bound the boots on each host by its cores: beyond that, they only time each other out."""
        starting = self.nodes(State.STARTING)
        booting = Counter(node.host for node in starting if node.may_boot)
        for node in starting:
            has_its_slots = len(node.attempts) >= node.claim.tasks
            if not node.may_boot and has_its_slots and booting[node.host] <= node.host_cores:
                self._update(node, boot_began_at=self._clock(), got_epoch=node.epoch)
                booting[node.host] += 1
                self._wake_task(next(iter(node.attempts.values())))
