"""Tells each Spark task of `map_in_ray` which actor is to have its next chunk.

The actors behind a DataFrame from `map_in_ray`, and which of them gets the next chunk.

One member of a pool, from the request for it to its end.

What one actor of a pool asks of Ray, and how many such the cluster can hold.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import ray

from ray_on_spark.autoscaler.request import Request
from ray_on_spark.data.coordinator import Desk, Visitor
from ray_on_spark.data.remote.mapper import Mapper, Work, map_until_dismissed
from ray_on_spark.data.remote.protocol.channel import Address, Channel
from ray_on_spark.data.remote_calls import CRUMB, connection, remote_call
from ray_on_spark.data.transfer import SECONDS_TO_REACH_A_NODE, unreachable
from ray_on_spark.errors import ConfigError, TransferError
from ray_on_spark.reporting.status import ClusterStatus
from ray_on_spark.sizing.plan import ON_WORKER, ON_WORKER_PER_CPU, ClusterPlan

_AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_OTHERS = ("resources", "runtime_env", "accelerator_type", "label_selector")


class ActorShape:
    def __init__(self, options: Mapping[str, Any], plan: ClusterPlan) -> None:
        if unknown := options.keys() - {*_AMOUNTS, *_OTHERS}:
            raise ConfigError(
                f"map_in_ray has no option {min(unknown)!r}. "
                f"Of Ray's own, it takes {', '.join([*_AMOUNTS, *_OTHERS])}."
            )
        try:
            remote_call(Mapper, **options)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"map_in_ray: {error}") from None
        self._options = dict(options)
        self._plan = plan
        amounts = {resource: options.get(name) for name, resource in _AMOUNTS.items()}
        amounts |= options.get("resources") or {}
        self._amounts = {name: it for name, it in amounts.items() if it}
        self.request = Request(tuple(sorted(self._amounts.items())))
        # It then works on the core of a Spark task that waits for it, and keeps no slot.
        self.borrows_cpu = not self.request.needs_compute

    def options(self, is_counted: bool) -> dict[str, Any]:
        """A worker has no more actors that are counted than it has CPUs."""
        ours = {ON_WORKER: ON_WORKER_PER_CPU} if is_counted else CRUMB if self.borrows_cpu else {}
        resources = {**(self._options.get("resources") or {}), **ours}
        return self._options | {"resources": resources, "scheduling_strategy": "SPREAD"}

    def room(self, status: ClusterStatus) -> int:
        """With every group at its maximum."""
        counted = {ON_WORKER: ON_WORKER_PER_CPU} if self.borrows_cpu else {}
        request = Request(tuple((self._amounts | counted).items()))
        nodes = [(self._plan.groups[it.name].shape, it.max_workers) for it in status.groups]
        nodes.append((self._plan.head, 1))
        return int(sum(request.copies_on_shape(shape) * count for shape, count in nodes))

    def needs_slots(self, status: ClusterStatus) -> bool:
        """Whether a worker must get Spark slots before a first actor can start."""
        shapes = (self._plan.groups[it.name].shape for it in status.groups if it.running)
        return not (self.borrows_cpu and any(map(self.request.copies_on_shape, shapes)))

    def why_no_slot(self) -> str:
        cure = (
            "Give Spark another slot, or leave lend_to_spark on"
            if self.borrows_cpu
            else "Give Spark another slot, start the cluster with narrower workers (cpus=), "
            "or let the actor reserve no CPU or GPU"
        )
        return (
            f"the worker of an actor that reserves {self.request} keeps the last Spark slots and "
            f"cannot park, so no task can feed it. {cure}."
        )


DEATHS_IN_A_ROW = 3


class Member:
    def __init__(self, is_counted: bool, on_built: Callable[[], None]) -> None:
        self.is_counted = is_counted  # against its worker's CPUs
        self.ray_node_id: str | None = None
        self.address: Address | None = None  # once it is built
        self.refusal: str | None = None  # the user's own error
        self.death: str | None = None
        self.has_ended = threading.Event()
        self.chunks = 0  # that it has now
        self.used_at = time.monotonic()
        self._on_built = on_built
        self._connection = connection()
        self._line: Channel | None = None
        self._actor: Any = None

    @property
    def is_placed(self) -> bool:
        return self.ray_node_id is not None

    def start(self, desk: Desk, work: Work, options: dict[str, Any], as_actor: bool) -> None:
        """A task finds a warm process and leaves it warm, which saves a second. An actor cannot."""
        fields = tuple(desk.ticket("map_in_ray", self)), tuple(work)
        if as_actor:
            self._actor = remote_call(Mapper, **options).remote()
            self.returned = self._actor.run.remote(*fields)
        else:
            task = remote_call(map_until_dismissed, **options, max_retries=0, name="map_in_ray")
            self.returned = task.remote(*fields)

    def attend(self, channel: Channel, request: dict[str, Any]) -> None:
        self._line, self.ray_node_id = channel, request["node"]
        if self.has_ended.is_set():
            channel.send(error="dismissed")
            return
        channel.send()
        news = channel.receive()
        self.used_at, self.refusal = time.monotonic(), news.get("refusal")
        if self.refusal is None:
            self.address = news["address"]
            self._on_built()
        channel.receive()  # until either side hangs up

    def note_return(self) -> None:
        """Once `returned` is ready."""
        try:
            ray.get(self.returned)
        except ray.exceptions.RayError as error:
            self.death = str(error)
        else:
            self.death = "it lost its connection to the driver"

    def end(self) -> None:
        self.has_ended.set()
        with contextlib.suppress(Exception):  # the cluster may be closing
            if self._actor is None and self._line:
                self._line.send(error="dismissed")
            elif connection() != self._connection:
                return
            elif self._actor is None:
                ray.cancel(self.returned)
            else:
                ray.kill(self._actor)


_CHUNKS_FOR_EACH = 2  # one to work on, and the next on its way


class Pool:
    """`keep` adds and removes members. It runs in a thread, from when a task comes until `rest`."""

    def __init__(self, name: str, keep: Callable[["Pool"], None]) -> None:
        self.name = name
        self.rows = 0
        self.is_closed = False
        self.members: tuple[Member, ...] = ()
        self.waiting: deque[Future[Member]] = deque()
        self._keep = keep
        self._is_kept = False
        self._lanes: Counter[int] = Counter()  # by Spark task
        self._left_at = self._refusing_until = 0.0
        self._refusal = ""
        self._lock = threading.Lock()

    def close(self) -> None:
        self.is_closed = True

    @property
    def built(self) -> list[Member]:
        return [it for it in self.members if it.address and not it.death]

    @property
    def placed(self) -> list[Member]:
        return [it for it in self.members if it.is_placed]

    @property
    def is_used(self) -> bool:
        return bool(self._lanes)

    @property
    def seconds_unused(self) -> float:
        return 0 if self._lanes else time.monotonic() - self._left_at

    @property
    def is_refusing(self) -> bool:
        return time.monotonic() < self._refusing_until

    def lanes_for_each_task(self) -> int:
        """Together a little more than the actors can take, so that a lack of them shows."""
        return 1 - (-_CHUNKS_FOR_EACH * len(self.built) // max(1, len(self._lanes)))

    @contextlib.contextmanager
    def used_by(self, task: int) -> Iterator[None]:
        with self._lock:
            self._lanes[task] += 1
            if not self._is_kept:
                self._is_kept = True
                name = "ray-on-spark pool"
                threading.Thread(target=self._keep, args=(self,), name=name, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._left_at = time.monotonic()
                self._lanes -= Counter([task])

    def rest(self) -> bool:
        """Whether there is nothing left to keep."""
        with self._lock:
            self._is_kept = bool(self.members or self._lanes)
            return not self._is_kept

    @contextlib.contextmanager
    def turn(self) -> Iterator[Future[Member]]:
        """For one chunk: the member that is to have it, once one is free."""
        turn: Future[Member] = Future()
        with self._lock:
            self.waiting.append(turn)
        self.assign()
        try:
            yield turn
        finally:
            with self._lock:
                if not turn.done():
                    self.waiting.remove(turn)
                elif not turn.exception():
                    turn.result().chunks -= 1
                    turn.result().used_at = time.monotonic()
            self.assign()

    def assign(self) -> None:
        with self._lock:
            while self.waiting and self.is_refusing:
                self.waiting.popleft().set_exception(TransferError(f"map_in_ray: {self._refusal}"))
            while self.waiting and (built := self.built):
                if (member := min(built, key=lambda it: it.chunks)).chunks >= _CHUNKS_FOR_EACH:
                    return
                member.chunks += 1
                self.waiting.popleft().set_result(member)

    def refuse(self, why: str, seconds: float = 1.0) -> None:
        """Fails the tasks that wait, and those that come for so long."""
        self._refusal, self._refusing_until = why, time.monotonic() + seconds
        self.assign()

    def add(self, member: Member) -> None:
        with self._lock:
            self.members += (member,)

    def dismiss(self, members: Collection[Member], *, if_free: bool = False) -> None:
        with self._lock:
            leaving = [it for it in members if not (if_free and it.chunks)]
            self.members = tuple(it for it in self.members if it not in leaving)
        for member in leaving:
            member.end()


_SECONDS_TO_HEAR_OF_A_DEATH = 10.0


class Dispatcher:
    def __init__(self, desk: Desk, pool: Pool, shape: ActorShape) -> None:
        self.ticket = desk.ticket("map_in_ray", self)
        self._desk = desk
        self._pool = pool
        self._shape = shape

    def close(self) -> None:
        self._pool.close()

    def attend(self, channel: Channel, request: dict[str, Any]) -> None:
        task = Visitor(self._desk, channel, "map_in_ray", request)
        with self._pool.used_by(request["task"]):
            while True:
                self._see_a_chunk_through(channel, task)

    def _see_a_chunk_through(self, channel: Channel, task: Visitor) -> None:
        had_it: set[Member] = set()
        unreachable_since = None
        while True:
            member, outcome = self._offer(channel, task)
            if "rows" in outcome:
                self._pool.rows += outcome["rows"]
                return
            has_died = member.has_ended.wait(_SECONDS_TO_HEAR_OF_A_DEATH)
            if "broken" in outcome and has_died:
                had_it.add(member)
                if len(had_it) >= DEATHS_IN_A_ROW and member.death:
                    raise TransferError(
                        f"map_in_ray: {len(had_it)} actors died while {self._pool.name} had the "
                        "same rows. If it ran out of memory, lower batch_size or concurrency. "
                        f"Ray said: {member.death}"
                    )
            elif not has_died:
                unreachable_since = unreachable_since or time.monotonic()
                if time.monotonic() - unreachable_since > SECONDS_TO_REACH_A_NODE:
                    raise unreachable("map_in_ray", str(*outcome.values()))

    def _offer(self, channel: Channel, task: Visitor) -> tuple[Member, dict[str, Any]]:
        pool = self._pool
        channel.receive()
        with pool.turn() as turn:
            task.wait(
                lambda seconds: concurrent.futures.wait([turn], seconds).done,
                may_need_slot=lambda: (
                    not pool.placed and self._shape.needs_slots(self._desk.status())
                ),
            )
            channel.send(actor=turn.result().address, lanes=pool.lanes_for_each_task())
            return turn.result(), channel.receive()
