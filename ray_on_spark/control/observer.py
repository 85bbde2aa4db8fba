"""Makes the picture, from the registry and the readers' latest. It waits for nothing."""

from __future__ import annotations

from collections.abc import Callable

from ray_on_spark_server.registry.registry import Registry

from .ray_client import Head, RayReader
from .spark_client import SparkReader
from .state import Memory, Phase, Picture, Settings


class Observer:
    """Only the loop sets `memory`. Any thread may take a picture."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        head: Head,
        ray: RayReader,
        spark: SparkReader,
        clock: Callable[[], float],
    ) -> None:
        self.memory = Memory(published={}, watching_since=clock())
        self._phases = {Phase.ASSEMBLING}
        self._settings = settings
        self._registry = registry
        self._head = head
        self._ray = ray
        self._spark = spark
        self._clock = clock

    def reach(self, phase: Phase) -> None:
        """No phase is gone back to, whichever thread comes last."""
        self._phases.add(phase)

    def picture(self) -> Picture:
        ray, spark, head = self._ray.view, self._spark.view, self._head.view()
        registry, phase = self._registry.snapshot(), max(self._phases)
        return Picture(
            self._clock(), phase, self._settings, registry, ray, spark, head, self.memory
        )
