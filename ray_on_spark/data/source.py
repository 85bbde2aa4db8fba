"""One evaluation of a DataFrame as blocks in Ray: which they are, and which receiver has each.

The driver's side of the Ray tasks that take a DataFrame's blocks: one on each chosen node.
"""

import contextlib
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import ray

from ray_on_spark.data import placement
from ray_on_spark.data.blocks import SMALL_BYTES, Block
from ray_on_spark.data.coordinator import Desk, Visitor
from ray_on_spark.data.recovery import Recomputation
from ray_on_spark.data.remote.client_proxy import run_generator, yielded
from ray_on_spark.data.remote.protocol.channel import Address, Channel
from ray_on_spark.data.remote.protocol.credentials import Ticket
from ray_on_spark.data.remote.receiving import receive
from ray_on_spark.data.remote.sending import RECEIPT_COLUMNS, rows_of, send_partition
from ray_on_spark.data.remote_calls import CRUMB, deputy, for_spark, is_client, near, remote_call
from ray_on_spark.data.transfer import unreachable

_SECONDS_FOR_ALL_TO_OPEN = 10


class Run:
    """What a receiver returns. Holding this holds all its blocks."""

    def __init__(self, ticket: Ticket, number: int, ray_node_id: str | None) -> None:
        options = {"num_cpus": 0, "resources": CRUMB, "max_retries": -1, "name": "to_ray"}
        options |= near(ray_node_id) if ray_node_id else {}
        self._generator = None
        self._blocks: list[Any] | None = None
        if is_client():  # which has no generators
            self.ended = deputy().run.remote(run_generator, receive, options, tuple(ticket), number)
        else:
            self._generator = remote_call(receive, **options).remote(tuple(ticket), number)
            self.ended = self._generator.completed()

    def blocks(self) -> list[Any]:
        """Once it has ended."""
        if self._blocks is None:
            result = ray.get(self.ended)
            self._blocks = list(result if self._generator is None else yielded(self._generator))
        return self._blocks

    def cancel(self) -> None:
        ray.cancel(self.ended if self._generator is None else self._generator)


@dataclass(eq=False)
class Receiver:
    asked_at: float = field(default_factory=time.monotonic)
    names: list[str] = field(default_factory=list)  # of the blocks that it yields, in order
    has_run: bool = False
    is_lost: bool = False
    address: Address | None = None  # while it takes blocks
    opened_at: float = 0.0
    line: Channel | None = None

    @property
    def is_starting(self) -> bool:
        return not (self.address or self.is_lost)


def are_open(receivers: Sequence[Receiver], now: float) -> bool:
    """Whether to send blocks now. Waiting for every receiver lets each block stay on its host.

    The wait counts from the first to open, since on a busy cluster all of them start slowly.
    """
    openings = [it.opened_at for it in receivers if it.address]
    if not openings:
        return False
    waited = [now - max(it.asked_at, min(openings)) for it in receivers if it.is_starting]
    return all(it >= _SECONDS_FOR_ALL_TO_OPEN for it in waited)


# A silent host takes 10 s each time, so these outlast the noticing of one that vanished.
_FAILURES_TO_REACH_A_RECEIVER, _SECONDS_AFTER_A_FAILURE = 12, 0.5
# A source holds its DataFrame, and so the blocks of any earlier round trip that it was made from.
_ROUND_TRIPS_TO_KEEP = 3

_sources: "weakref.WeakSet[Source]" = weakref.WeakSet()


class Facts(NamedTuple):
    size: int
    tensor_widths: tuple[int, ...]


class Source:
    """It lives as long as the Datasets made from it, to have their lost blocks sent again."""

    def __init__(self, desk: Desk, frame: Any, schema: pa.Schema, block_bytes: int) -> None:
        self.schema = schema
        self.block_ids: frozenset[str] = frozenset()
        self.tensor_columns: frozenset[str] = frozenset()
        self._facts: dict[str, Facts] = {}  # by name
        self.rows_offered = self.bytes_offered = 0
        self.read_at = float("-inf")  # when Spark last read a DataFrame that was made from it
        self._desk = desk
        self._ticket = desk.ticket("to_ray", self)
        send = for_spark(send_partition, self._ticket, schema, block_bytes)
        self.recomputation = Recomputation(desk, frame.mapInArrow(send, RECEIPT_COLUMNS))
        self.parents: weakref.WeakSet[Source] = weakref.WeakSet()
        self._made_at = time.monotonic()
        self._receivers: list[Receiver] = []
        self._runs: dict[Receiver, Run] = {}
        self._small: dict[str, Any] = {}
        self._holders: dict[str, tuple[Receiver, int]] = {}
        self._is_settled = False
        self._changed = threading.Condition()

    def start_receivers(self, ray_node_ids: Sequence[str | None]) -> None:
        with self._changed:
            for node in ray_node_ids:
                self._receivers.append(receiver := Receiver())
                self._runs[receiver] = Run(self._ticket, len(self._receivers) - 1, node)

    def wait_for_receivers(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(self._are_receivers_open, seconds)

    def check_receivers(self) -> None:
        """Raises Ray's error for one that has failed. One that was lost is run again instead."""
        with self._changed:
            runs = {it.ended: it for it in self._runs.values()}
        for ended in ray.wait(list(runs), num_returns=len(runs), timeout=0)[0] if runs else ():
            runs[ended].blocks()

    def settle(self, names: Sequence[str]) -> None:
        """Spark's job is over, and these are the blocks that count."""
        with self._changed:
            wanted = set(names)
            for receiver in sorted(self._receivers, key=lambda it: not it.is_lost):
                places = enumerate(receiver.names)
                self._holders |= {it: (receiver, place) for place, it in places if it in wanted}
            self._is_settled = True
            holding = {receiver for receiver, _ in self._holders.values()}
            for receiver in self._receivers:
                if receiver.line:
                    with contextlib.suppress(OSError):
                        receiver.line.send(done=True)
                if receiver not in holding:
                    run = self._runs.pop(receiver)
                    if (receiver.is_lost or not receiver.has_run) and ray.is_initialized():
                        run.cancel()  # or it would ask for a worker
            self._changed.notify_all()

    def is_stored(self, seconds: float) -> bool:
        ends = [it.ended for it in self._runs.values()]
        return not (ends and ray.wait(ends, num_returns=len(ends), timeout=seconds)[1])

    def claim(self, names: Sequence[str]) -> list[Block]:
        """Once they are stored."""
        yielded = {receiver: run.blocks() for receiver, run in self._runs.items()}
        held = {name: yielded[it][place] for name, (it, place) in self._holders.items()}
        references = self._small | held
        blocks = [Block(references[it], rows_of(it), self._facts[it].size) for it in names]
        self.block_ids = frozenset(it.reference.hex() for it in blocks)
        widths = zip(*{self._facts[it].tensor_widths for it in names}, strict=True)
        by_column = zip(self.schema.names, widths, strict=False)
        self.tensor_columns = frozenset(name for name, it in by_column if min(it) == max(it) > 0)
        return blocks

    def cut_off_ancestors(self) -> None:
        """Once Spark's job is over. In a loop of round trips, memory would otherwise only grow."""
        self.parents.update(it for it in list(_sources) if it.read_at >= self._made_at)
        _sources.add(self)
        generation = {self}
        for _ in range(_ROUND_TRIPS_TO_KEEP):
            generation = {parent for it in generation for parent in it.parents}
        for ancestor in generation:
            ancestor.recomputation.receipts = None

    def let_go(self) -> None:
        """Of the blocks, which are from now on held by the Dataset or by nothing."""
        if not self._is_settled:
            self.settle([])
        self._runs.clear()
        self._small.clear()

    def attend(self, channel: Channel, request: dict[str, Any]) -> None:
        if request["role"] == "sender":
            self._attend_sender(channel, Visitor(self._desk, channel, "to_ray", request))
            return
        with self._changed:
            receiver = self._receivers[request["number"]]
            is_first_run, receiver.has_run = not receiver.has_run, True
        if is_first_run:
            self._attend_receiver(channel, receiver)
        else:
            self._attend_receiver_again(channel, receiver)

    def _attend_sender(self, channel: Channel, task: Visitor) -> None:
        while True:
            offer = channel.receive()
            if "failure" not in offer:
                failures = 0
                self._note(offer)
            elif (failures := failures + 1) <= _FAILURES_TO_REACH_A_RECEIVER:
                time.sleep(_SECONDS_AFTER_A_FAILURE)  # to hear whether it was lost
            else:
                raise unreachable("to_ray", offer["failure"])
            if self._is_settled:
                channel.send(**self.recomputation.order_for(offer["name"]))
            elif offer["size"] < SMALL_BYTES:
                channel.send(here=True)
                self._keep(offer["name"], channel.receive_table())
                channel.send()
            else:
                task.wait(self._find_receivers, lambda: not self._open_receivers())
                channel.send(receivers=[it.address for it in self._open_receivers()])

    def _note(self, offer: dict[str, Any]) -> None:
        with self._changed:
            if not self._is_settled and offer["name"] not in self._facts:
                self._facts[offer["name"]] = Facts(offer["size"], tuple(offer["widths"]))
                self.rows_offered += rows_of(offer["name"])
                self.bytes_offered += offer["size"]

    def _keep(self, name: str, block: pa.Table) -> None:
        """In the head's store: as a task's result, Ray would put it in this process's heap."""
        reference = ray.put(block)
        with self._changed:
            if not self._is_settled:
                self._small[name] = reference

    def _find_receivers(self, seconds: float) -> bool:
        with self._changed:
            if not self._is_settled and all(it.is_lost for it in self._receivers):
                nodes = placement.hosts_of_work(self._desk.status())
                self.start_receivers([placement.ray_id(it) for it in nodes] or [None])
        return self.wait_for_receivers(seconds)

    def _open_receivers(self) -> list[Receiver]:
        return [it for it in self._receivers if it.address]

    def _are_receivers_open(self) -> bool:
        return self._is_settled or are_open(self._receivers, time.monotonic())

    def _attend_receiver(self, channel: Channel, receiver: Receiver) -> None:
        try:
            channel.send()
            address = channel.receive()["address"]
            with self._changed:
                if self._is_settled:
                    channel.send(done=True)
                elif not receiver.is_lost:
                    receiver.address, receiver.line = address, channel
                    receiver.opened_at = time.monotonic()
                self._changed.notify_all()
            while True:
                name = channel.receive()["name"]
                with self._changed:
                    if not (self._is_settled or receiver.is_lost):
                        receiver.names.append(name)
                        channel.send()
        finally:
            self._write_off(receiver)

    def _attend_receiver_again(self, channel: Channel, receiver: Receiver) -> None:
        self._write_off(receiver)
        with self._changed:
            self._changed.wait_for(lambda: self._is_settled)
        places = enumerate(receiver.names)
        names = [it if self._holders.get(it) == (receiver, at) else None for at, it in places]
        self.recomputation.attend(channel, names)

    def _write_off(self, receiver: Receiver) -> None:
        with self._changed:
            receiver.is_lost, receiver.address, receiver.line = True, None, None
            self._changed.notify_all()
