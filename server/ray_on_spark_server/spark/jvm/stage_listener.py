"""Hears from Spark when a stage begins or ends."""

from __future__ import annotations

from .availability import JvmCalls
from .catalog import STAGE_EVENTS
from .gateway import java_class


class JvmStageListener:
    """A Spark listener that releases a semaphore in the JVM, on which `wait` blocks.

    It is built from the JDK's own classes, so Py4J needs no callback server.
    """

    def __init__(self, calls: JvmCalls) -> None:
        context = calls.context
        self._calls = calls
        self._is_closed = False
        self._bus = calls.scala.listenerBus()
        self._events = java_class(context, "java.util.concurrent.Semaphore")(0)
        interface = java_class(context, "org.apache.spark.scheduler.SparkListenerInterface")
        create = java_class(context, "java.beans.EventHandler").create
        self._listeners = [
            create(interface._java_lang_class, self._events, "release", None, event)
            for event in ("onStageSubmitted", "onStageCompleted")
        ]
        for listener in self._listeners:  # after Spark's own, so its status is current
            self._bus.addToStatusQueue(listener)

    @classmethod
    def if_possible(cls, calls: JvmCalls) -> JvmStageListener | None:
        if calls.has(STAGE_EVENTS):
            with calls.attempt(STAGE_EVENTS):
                return cls(calls)
        return None

    @classmethod
    def try_out(cls, calls: JvmCalls) -> None:
        if listener := cls.if_possible(calls):
            with calls.attempt(STAGE_EVENTS):
                listener._events.release()
                listener.wait()
            listener.close()

    def wait(self) -> bool:
        with self._calls.attempt(STAGE_EVENTS):
            self._events.acquire()
            self._events.drainPermits()
            return not self._is_closed
        return False

    def close(self) -> None:
        self._is_closed = True
        with self._calls.attempt(STAGE_EVENTS):
            self._events.release()
        with self._calls.attempt(STAGE_EVENTS):
            for listener in self._listeners:
                self._bus.removeListener(listener)
