"""Starts and ends a pool's actors, so that they exist only while Spark has use for them.

How many actors a pool should have. Pure: it is told what there is, and for how long.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import ray

from ray_on_spark.config.units import counted
from ray_on_spark.console.progress import Progress
from ray_on_spark.data import placement
from ray_on_spark.data.actor_pool import DEATHS_IN_A_ROW, ActorShape, Member, Pool
from ray_on_spark.data.coordinator import Desk
from ray_on_spark.data.remote.mapper import Work
from ray_on_spark.data.remote_calls import connection
from ray_on_spark.data.transfer import NEW_WORKER_SECONDS, POLL_SECONDS, connect
from ray_on_spark.errors import TransferError
from ray_on_spark.reporting.status import ClusterStatus, NodeStatus

# Chunks must have waited this long before more actors are worth their start.
SECONDS_TO_GROW = 1.0
SECONDS_TO_SHRINK = 10.0
# The actors outlast a query, so that the next one need not load the model again.
SECONDS_TO_RELEASE = 30.0


@dataclass(frozen=True)
class Need:
    least: int
    most: int
    members: int  # asked for, whether placed or not
    built: int
    idle: int  # members that have had no chunk for `SECONDS_TO_SHRINK`
    waiting_chunks: int
    seconds_waiting: float  # since the last new member, less the time in which none waited
    seconds_unused: float  # since the last Spark task left


def wanted_members(need: Need, is_in_a_stream: Callable[[], object]) -> int:
    if need.seconds_unused >= SECONDS_TO_RELEASE and not is_in_a_stream():
        return 0
    wanted = need.members if need.waiting_chunks else need.members - need.idle
    if need.seconds_waiting >= SECONDS_TO_GROW:
        wanted = max(wanted, need.built + min(need.built, need.waiting_chunks))
    return min(max(wanted, need.least), need.most)


_SECONDS_WITHOUT_A_SLOT = 0.5
_SECONDS_TO_REFUSE = 20.0  # longer than Spark takes to try a task four times
_SECONDS_BETWEEN_REPORTS = 10.0

_kept: set[Pool] = set()


@dataclass(frozen=True)
class Terms:
    work: Work
    shape: ActorShape
    least: int
    most: int | None
    is_streaming: bool
    is_class: bool


def keep(desk: Desk, terms: Terms, pool: Pool) -> None:
    keeper = _Keeper(desk, terms, pool)
    while True:
        _kept.add(pool)
        try:
            keeper.step()
        except Exception as error:
            pool.refuse(str(error))
            pool.dismiss(pool.members)
            time.sleep(POLL_SECONDS)
        if not pool.members:
            _kept.discard(pool)
        if pool.rest():
            return


class _Keeper:
    def __init__(self, desk: Desk, terms: Terms, pool: Pool) -> None:
        self._desk = desk
        self._cluster = desk.cluster
        self._terms = terms
        self._pool = pool
        self._connection: str | None = None
        self._rows_when_cut = self._rows_before_query = pool.rows
        now = time.monotonic()
        self._placed_at = self._spark_ran_at = self._reported_at = self._looked_at = now
        self._seconds_waiting = 0.0
        self._most = terms.most
        self._deaths = 0
        self._has_warned = self._has_borrowed = False

    def step(self) -> None:
        pool = self._pool
        if pool.is_closed and not pool.is_used:
            pool.dismiss(pool.members)
            return
        self._cluster.lifetime.require_open()
        if self._connection is None or self._connection != connection():
            pool.dismiss(pool.members)  # ray.shutdown() has ended them
            if not pool.is_used:
                return
            connect(self._cluster, "map_in_ray")
            self._connection = connection()
        status = self._desk.status()
        self._leave_spark_a_slot(status)
        self._require_room()
        self._resize(self._wanted(status), status)
        self._hear()
        self._report()

    def _wanted(self, status: ClusterStatus) -> int:
        pool, terms, now = self._pool, self._terms, time.monotonic()
        room = terms.shape.room(status)
        if room < terms.least and not self._has_warned:
            self._has_warned = True
            text = (
                f"map_in_ray: the cluster has room for {counted(room, 'actor')} of {pool.name}, "
                f"not {terms.least}. Raise max_workers, or lower concurrency."
            )
            logging.getLogger("ray_on_spark").warning("%s", text)
        change = (now - self._looked_at) * (1 if pool.waiting and pool.built else -1)
        self._seconds_waiting = min(max(0, self._seconds_waiting + change), SECONDS_TO_SHRINK)
        self._looked_at = now
        rested = (it for it in pool.members if now - it.used_at >= SECONDS_TO_SHRINK)
        need = Need(
            least=terms.least,
            most=max(1, min(room, self._most or room)),
            members=len(pool.members),
            built=len(pool.built),
            idle=sum(not it.chunks for it in rested),
            waiting_chunks=len(pool.waiting),
            seconds_waiting=self._seconds_waiting,
            seconds_unused=pool.seconds_unused,
        )
        return wanted_members(
            need, lambda: terms.is_streaming and self._cluster.spark.streams.active
        )

    def _resize(self, wanted: int, status: ClusterStatus) -> None:
        pool, terms, shape = self._pool, self._terms, self._terms.shape
        by_worth = sorted(pool.members, key=lambda it: (bool(it.chunks), it.is_placed, it.used_at))
        pool.dismiss(by_worth[: max(0, len(by_worth) - wanted)], if_free=True)
        is_crowded_out = (
            shape.borrows_cpu
            and not pool.placed
            and _are_cpus_counted_on(status)
            and all(it.is_counted for it in pool.members)
        )
        if is_crowded_out:
            pool.dismiss(pool.members[:1])
        as_actor = terms.is_class or not shape.borrows_cpu
        while pool.is_used and len(pool.members) < wanted and not pool.is_refusing:
            # Two pools in one query each need an actor, even on a single CPU.
            is_counted = shape.borrows_cpu and not is_crowded_out
            member = Member(is_counted, pool.assign)
            member.start(self._desk, terms.work, shape.options(is_counted), as_actor)
            pool.add(member)
            pool.assign()  # in case it was built already
            self._seconds_waiting, is_crowded_out = 0, False

    def _require_room(self) -> None:
        now = time.monotonic()
        if self._pool.placed or not self._pool.waiting:
            self._placed_at = now
        elif now - self._placed_at > NEW_WORKER_SECONDS:
            self._placed_at = now
            raise TransferError(
                f"Ray had no room for an actor in {NEW_WORKER_SECONDS} s. "
                "cluster.status() shows what it waits for."
            )

    def _leave_spark_a_slot(self, status: ClusterStatus) -> None:
        """Actors that keep every slot would wait for ever for the tasks that feed them."""
        pool, shape, now = self._pool, self._terms.shape, time.monotonic()

        def lends(worker: NodeStatus) -> bool:
            return worker.can_park and status.lend_to_spark

        hosts = {it.ray_node_id for it in pool.placed}
        keepers = [it for it in placement.workers(status) if it.ray_node_id in hosts]
        keepers = [it for it in keepers if not (shape.borrows_cpu and lends(it))]
        if self._has_borrowed:  # so there is no need to wait and see whether they will park
            has_hope = status.slots.held_by_ray != status.slots.total
        else:
            has_hope = placement.spark_can_run(status)
        has_hope |= placement.spark_can_grow(status, self._cluster.plan)
        if pool.is_used or has_hope or not (keepers and status.slots.waiting_tasks):
            self._spark_ran_at = now
        elif now - self._spark_ran_at >= _SECONDS_WITHOUT_A_SLOT:
            self._spark_ran_at = now
            if self._desk.slot_queue.borrow(keepers):
                self._has_borrowed = True
            elif not (any(map(lends, keepers)) and self._desk.slot_queue.can_move_tasks()):
                self._give_up_an_actor()

    def _give_up_an_actor(self) -> None:
        pool = self._pool
        *staying, _ = pool.placed
        pool.dismiss([it for it in pool.members if it not in staying])
        if not staying and pool.rows == self._rows_when_cut:
            pool.refuse(self._terms.shape.why_no_slot(), _SECONDS_TO_REFUSE)
        self._rows_when_cut, self._most = pool.rows, len(staying) or 1

    def _hear(self) -> None:
        pool = self._pool
        if not (members := {it.returned: it for it in pool.members}):
            time.sleep(POLL_SECONDS)
            return
        for returned in ray.wait(list(members), num_returns=len(members), timeout=POLL_SECONDS)[0]:
            members[returned].note_return()
        pool.dismiss(gone := [it for it in members.values() if it.death or it.refusal])
        if refusal := next((it.refusal for it in gone if it.refusal), None):
            pool.refuse(refusal)
        elif unbuilt := [it for it in gone if not it.address]:
            self._deaths = (self._deaths + 1) % DEATHS_IN_A_ROW
            if not self._deaths:
                pool.refuse(
                    f"{DEATHS_IN_A_ROW} actors in a row died while {pool.name} was being built. "
                    f"Ray said: {unbuilt[0].death}"
                )
        elif pool.built:
            self._deaths = 0

    def _report(self) -> None:
        pool, now = self._pool, time.monotonic()
        if self._terms.is_streaming or pool.seconds_unused > 1:
            self._reported_at, self._rows_before_query = now, pool.rows
        elif now - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._reported_at, rows = now, pool.rows - self._rows_before_query
            if built := len(pool.built):
                doing = f"{rows:,} rows through {counted(built, 'actor')} of"
            else:
                doing = "building" if pool.placed else "waiting for a worker with room for"
            Progress(self._cluster.config.progress).say(f"map_in_ray: {doing} {pool.name}")


def _are_cpus_counted_on(status: ClusterStatus) -> bool:
    cpus = (it.resources.get("CPU") for it in placement.hosts_of_work(status))
    actors = sum(it.is_counted for pool in list(_kept) for it in pool.placed)
    return 0 < sum(it.total for it in cpus if it) <= actors
