"""A cluster as the job server shows it to the status page and to other processes."""

from __future__ import annotations

import threading
import time
from typing import Any

from ray_on_spark_server.registry.bounds import Refused
from ray_on_spark_server.wire import Adapt, AskCertificate, Certificate

from ..errors import RayOnSparkError
from ..reporting.reporter import Reporter
from .auth.security import Security
from .operations import Operations

_EVENTS_ON_THE_PAGE = 100


class RemoteControl:
    def __init__(self, operations: Operations, reporter: Reporter, security: Security) -> None:
        self._security = security
        self._operations = operations
        self._reporter = reporter
        self._waiting = threading.Lock()

    def snapshot(self) -> dict[str, Any]:
        now = time.monotonic()
        return {
            "status": self.status(),
            "events": [it.to_dict() for it in self._reporter.events()[-_EVENTS_ON_THE_PAGE:]],
            "samples": [
                {"seconds_ago": now - at, "workers": workers, "demand": demand}
                for at, workers, demand in self._reporter.samples.copy()
            ],
            "dashboard_link": self._operations.dashboard_link,
        }

    def status(self) -> dict[str, Any]:
        # One handler at a time waits for Ray, so that the others are free for check-ins.
        may_wait = self._waiting.acquire(blocking=False)
        try:
            tallies = self._operations.take_census(may_wait)
        finally:
            if may_wait:
                self._waiting.release()
        return self._operations.status(tallies).to_dict()

    def usage(self) -> dict[str, Any]:
        return self._operations.usage().to_dict()

    def events(self) -> list[dict[str, Any]]:
        return [event.to_dict() for event in self._reporter.events()]

    def logs(self) -> dict[str, str]:
        return self._operations.logs()

    def adapt(self, call: Adapt) -> None:
        try:
            self._operations.adapt(call.group, call.minimum, call.maximum, call.force)
        except RayOnSparkError as error:
            raise Refused(str(error)) from None

    def certificate(self, call: AskCertificate) -> Certificate:
        return self._security.for_worker(call)

    def close(self) -> None:
        self._operations.lifetime.close_in_background("It was closed from another process.")
