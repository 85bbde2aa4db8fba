"""Who has Spark's slots: which workers park, and which return."""

from __future__ import annotations

from collections.abc import Iterator

from ray_on_spark_server.nodes import Slot, State

from ..actions import Action, PutFirst, Standing, WatchRay
from ..state import Picture
from .leaving import who_leaves
from .needs import needed_workers
from .returning import who_returns, withdraw_new_workers, withdraw_returns
from .shares import BESIDE_FREE_SLOTS, CONTENT, QUIET, ROOM, WAITING, Shares, spark_is_done

# Between looks at Ray: while slots may change hands, and once all that is parked waits to end.
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS_AT_REST = 0.08, 0.5


def share_slots(picture: Picture) -> Iterator[Action]:
    """An idle worker leaves whenever Spark waits; a busy one, while Ray has more than its share.

    A parked one returns for work within that share, and without work once Spark is done.
    """
    shares, spark = Shares.of(picture), picture.spark_load
    yield from _note_spark(picture, shares)
    is_waiting = bool(spark and spark.waiting_tasks and picture.is_sharing)
    if not is_waiting and all(it.slot is Slot.HOLDING for it in picture.nodes()):
        return
    needed = needed_workers(picture)
    is_at_rest = not needed and not (spark and spark.busy) and spark_is_done(picture)
    yield WatchRay(_SECONDS_BETWEEN_LOOKS_AT_REST if is_at_rest else _SECONDS_BETWEEN_LOOKS)
    yield from withdraw_new_workers(picture, shares, is_waiting)
    if is_waiting:
        yield from withdraw_returns(picture, shares, needed)
    yield from who_leaves(picture, shares, needed, is_waiting)
    yield from who_returns(picture, shares, needed)
    if ranks := _ranks(picture, is_waiting):
        yield PutFirst(ranks)


def _note_spark(picture: Picture, shares: Shares) -> Iterator[Action]:
    if spark := picture.spark_load:
        conditions = {
            QUIET: not spark.busy,
            WAITING: spark.waiting_tasks,
            CONTENT: not spark.waiting_tasks,
            ROOM: shares.free or not spark.busy,
            BESIDE_FREE_SLOTS: spark.waiting_tasks and shares.free,
        }
        yield from (Standing(it) for it, holds in conditions.items() if holds)


def _ranks(picture: Picture, is_waiting: bool) -> dict[str, int]:
    ranks = {it.spark_job_group_id: -2 for it in picture.nodes() if it.slot is Slot.RETURNING}
    if is_waiting:
        coming = (it for it in picture.nodes(State.QUEUED, State.STARTING) if not it.may_boot)
        ranks |= {it.spark_job_group_id: -1 for it in coming}
    return ranks
