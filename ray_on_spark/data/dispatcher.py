"""Tells each Spark task of `map_in_ray` which actor is to have its next chunk."""

import concurrent.futures
import time
from typing import Any

from ray_on_spark.data.actor_pool import Pool
from ray_on_spark.data.coordinator import Desk, Visitor
from ray_on_spark.data.pool_members import DEATHS_IN_A_ROW, Member
from ray_on_spark.data.pool_shape import ActorShape
from ray_on_spark.data.remote.protocol.channel import Channel
from ray_on_spark.data.transfer import SECONDS_TO_REACH_A_NODE, unreachable
from ray_on_spark.errors import TransferError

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
