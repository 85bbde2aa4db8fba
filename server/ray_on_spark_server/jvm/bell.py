"""Hears from Spark when a stage begins or ends."""

from __future__ import annotations

import contextlib
from typing import Any

from py4j.protocol import Py4JError

from .gateway import java_class


class StageBell:
    """A Spark listener made of the JDK's own parts, so Py4J needs no callback server."""

    def __init__(self, context: Any) -> None:
        self._is_closed = False
        self._bus = context._jsc.sc().listenerBus()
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
    def if_possible(cls, context: Any) -> StageBell | None:
        try:
            return cls(context)
        except (Py4JError, TypeError):  # a JDK without java.beans, or a host that bars it
            return None

    def wait(self) -> bool:
        try:
            self._rings.acquire()
            self._rings.drainPermits()
        except (Py4JError, OSError):
            return False
        return not self._is_closed

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(Py4JError, OSError):
            self._rings.release()
            for listener in self._listeners:
                self._bus.removeListener(listener)
