"""The one reader of Ray. Only `poll` waits for it, in a thread of its own."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ray_on_spark_server.nodes import Node
from ray_on_spark_server.registry import Registry

from ..errors import RayOnSparkError
from ..node.head_proxy import DrainCall
from .load import Load
from .picture import HeadView, RayView, Reading


class HeadUnavailable(RayOnSparkError):
    """The head did not answer."""


class Head(Protocol):
    def view(self) -> HeadView:
        """Does not wait."""

    def look(self, drains: list[DrainCall], deaths_of: list[str]) -> Mapping[str, Any]:
        """What `HeadProxy.look` returns. Raises HeadUnavailable."""


class RayReader:
    def __init__(
        self,
        head: Head,
        registry: Registry,
        tell: Callable[[str, str], None],
        wake_self: Callable[[], object],
        wake_loop: Callable[[], object],
        clock: Callable[[], float],
    ) -> None:
        self.view = RayView(Reading(None, clock()))
        self._head = head
        self._registry = registry
        self._tell = tell
        self._wake_self = wake_self
        self._wake_loop = wake_loop
        self._clock = clock
        self._lock = threading.Lock()
        self._drains: dict[str, DrainCall] = {}
        self._deaths_of: dict[str, None] = {}

    def drain(self, node: Node, only_if_idle: bool, why: str) -> None:
        assert node.ray_node_id
        with self._lock:
            self._drains[node.node_id] = (node.node_id, node.ray_node_id, only_if_idle, why)
        self._wake_self()

    def ask_about_death(self, node: Node) -> None:
        with self._lock:
            self._deaths_of[node.node_id] = None
        self.hurry()

    def hurry(self) -> None:
        if not self.view.load.error:  # each failure wakes the loop, which would ask again
            self._wake_self()

    def poll(self) -> None:
        began = self._clock()
        if self._head.view().node is None:
            self.view = RayView(Reading(None, began))
            return
        with self._lock:
            drains, self._drains = list(self._drains.values()), {}
            deaths_of, self._deaths_of = list(self._deaths_of), {}
        try:
            self._take_in(self._head.look(drains, deaths_of), began)
        except Exception as error:
            text = str(error) if isinstance(error, HeadUnavailable) else repr(error)
            self.view = RayView(self._failed(text), self.view.broken_parts)
        self._wake_loop()

    def _take_in(self, news: Mapping[str, Any], began: float) -> None:
        for node_id, only_if_idle, accepted in news["drain_answers"]:
            self._registry.drain_answered(node_id, only_if_idle, accepted)
        for death, error in news["autoscaler_deaths"]:
            message = f"Ray's autoscaler {death} and is being restarted. {error}"
            self._tell("autoscaler_restarted", message.strip())
        if news["error"]:
            load = self._failed(news["error"])
        else:
            load = Reading(Load.read(news["load"]), now := self._clock(), took=now - began)
        self.view = RayView(load, news["broken_parts"], news["deaths"])

    def _failed(self, error: str) -> Reading[Load]:
        return dataclasses.replace(self.view.load, error=error)
