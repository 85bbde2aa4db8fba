"""One member of a pool, from the request for it to its end."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import ray

from ray_on_spark.data.coordinator import Desk
from ray_on_spark.data.remote.mapper import Mapper, Work, map_until_dismissed
from ray_on_spark.data.remote.protocol.channel import Address, Channel
from ray_on_spark.data.remote_calls import connection, remote_call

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
