"""Reads what runs on the workers, in a thread of its own. No decision of the loop rests on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from ray_on_spark_server.nodes import JOINED, State

from ..sizing.plan import ON_WORKER
from .load import Load, Tallies
from .ray_client import HeadUnavailable
from .state import Picture

WORKERS_PER_CENSUS = 100
SECONDS_A_CENSUS_HOLDS = 5.0


class CensusReader:
    def __init__(
        self,
        take: Callable[[list[str], str], Tallies],
        picture: Callable[[], Picture],
        clock: Callable[[], float],
    ) -> None:
        self._take = take
        self._picture = picture
        self._clock = clock
        self._is_wanted = False
        self._latest: tuple[float, Tallies] = (clock(), {})

    def want(self) -> None:
        self._is_wanted = True

    def latest(self) -> Tallies:
        taken_at, tallies = self._latest
        return tallies if self._clock() - taken_at <= SECONDS_A_CENSUS_HOLDS else {}

    def poll(self) -> None:
        if not self._is_wanted:
            return
        self._is_wanted = False
        tallies: Tallies = {}
        if workers := _most_in_question(self._picture()):
            with contextlib.suppress(HeadUnavailable):  # the reader of Ray tells of that
                tallies = self._take(workers, ON_WORKER)
        self._latest = self._clock(), tallies


def _most_in_question(picture: Picture) -> list[str]:
    """Draining workers, then busy ones, each oldest first."""
    load = picture.ray_load or Load()
    nodes = sorted(
        picture.nodes(*JOINED),
        key=lambda it: (it.state is not State.DRAINING, bool(load.idle_seconds(it.ray_node_id))),
    )
    return [it.ray_node_id for it in nodes[:WORKERS_PER_CENSUS] if it.ray_node_id]
