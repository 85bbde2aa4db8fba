"""Hears from Spark when a stage begins or ends."""

from __future__ import annotations

from .availability import Reaches
from .catalog import STAGE_EVENTS
from .gateway import java_class


class StageBell:
    """A Spark listener made of the JDK's own parts, so Py4J needs no callback server."""

    def __init__(self, reaches: Reaches) -> None:
        context = reaches.context
        self._reaches = reaches
        self._is_closed = False
        self._bus = reaches.scala.listenerBus()
        self._rings = java_class(context, "java.util.concurrent.Semaphore")(0)
        interface = java_class(context, "org.apache.spark.scheduler.SparkListenerInterface")
        create = java_class(context, "java.beans.EventHandler").create
        self._listeners = [
            create(interface._java_lang_class, self._rings, "release", None, event)
            for event in ("onStageSubmitted", "onStageCompleted")
        ]
        for listener in self._listeners:  # behind the one that keeps Spark's status
            self._bus.addToStatusQueue(listener)

    @classmethod
    def if_possible(cls, reaches: Reaches) -> StageBell | None:
        if reaches.has(STAGE_EVENTS):
            with reaches.attempt(STAGE_EVENTS):
                return cls(reaches)
        return None

    @classmethod
    def try_ringing(cls, reaches: Reaches) -> None:
        if bell := cls.if_possible(reaches):
            with reaches.attempt(STAGE_EVENTS):
                bell._rings.release()
                bell.wait()
            bell.close()

    def wait(self) -> bool:
        with self._reaches.attempt(STAGE_EVENTS):
            self._rings.acquire()
            self._rings.drainPermits()
            return not self._is_closed
        return False

    def close(self) -> None:
        self._is_closed = True
        with self._reaches.attempt(STAGE_EVENTS):
            self._rings.release()
        with self._reaches.attempt(STAGE_EVENTS):
            for listener in self._listeners:
                self._bus.removeListener(listener)
