"""The driver's side of the Ray tasks that take a DataFrame's blocks: one on each chosen node."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from ray_on_spark.data.remote.client_proxy import run_generator, yielded
from ray_on_spark.data.remote.protocol.channel import Address, Channel
from ray_on_spark.data.remote.protocol.credentials import Ticket
from ray_on_spark.data.remote.receiving import receive
from ray_on_spark.data.remote_calls import CRUMB, deputy, is_client, near, remote_call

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
