"""Hears from Spark when a stage begins or ends."""

from __future__ import annotations

from .availability import JvmCalls
from .catalog import STAGE_EVENTS
from .gateway import java_class


class JvmStageListener:
    """A Spark listener made of the JDK's own parts, so Py4J needs no callback server."""

    def __init__(self, calls: JvmCalls) -> None:
        context = calls.context
        self._calls = calls
        self._is_closed = False
        self._bus = calls.scala.listenerBus()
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
    def if_possible(cls, calls: JvmCalls) -> JvmStageListener | None:
        if calls.has(STAGE_EVENTS):
            with calls.attempt(STAGE_EVENTS):
                return cls(calls)
        return None

    @classmethod
    def try_ringing(cls, calls: JvmCalls) -> None:
        if listener := cls.if_possible(calls):
            with calls.attempt(STAGE_EVENTS):
                listener._rings.release()
                listener.wait()
            listener.close()

    def wait(self) -> bool:
        with self._calls.attempt(STAGE_EVENTS):
            self._rings.acquire()
            self._rings.drainPermits()
            return not self._is_closed
        return False

    def close(self) -> None:
        self._is_closed = True
        with self._calls.attempt(STAGE_EVENTS):
            self._rings.release()
        with self._calls.attempt(STAGE_EVENTS):
            for listener in self._listeners:
                self._bus.removeListener(listener)
