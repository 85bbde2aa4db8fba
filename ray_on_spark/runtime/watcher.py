"""The thread that watches a running cluster, and closes it when it cannot go on."""

from __future__ import annotations

import logging
import socket
import threading
import time
from collections.abc import Callable

from ..autoscaler.controller import Controller
from ..autoscaler.scaler import HeadUnavailable
from ..platforms.base import Platform
from ..reporting.events import EventLog
from .failures import hopeless_launches
from .head import Head

_TICK = 1.0
# A look at a large cluster costs more, and the interpreter is the user's too.
_SHARE_OF_A_CORE = 0.02
_LONGEST_TICK = 3.0

_log = logging.getLogger("ray_on_spark")


class Watcher:
    def __init__(
        self,
        head: Head,
        controller: Controller,
        events: EventLog,
        platform: Platform,
        idle_limit: float | None,
        give_up: Callable[[str, bool], None],
        each_tick: Callable[[], None],
    ) -> None:
        """`give_up` takes the reason, and whether it is a failure."""
        self.started_up = False
        self._head = head
        self._controller = controller
        self._events = events
        self._platform = platform
        self._idle_limit = idle_limit
        self._give_up = give_up
        self._each_tick = each_tick
        self._stopping = threading.Event()
        self._alarm, self._alarm_switch = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="ray-on-spark watcher", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._alarm_switch.send(b"!")
        self._thread.join()
        self._alarm.close()
        self._alarm_switch.close()

    def _run(self) -> None:
        while not self._stopping.is_set():
            if verdict := self._reason_to_close():
                # From another thread, because closing waits for this one.
                threading.Thread(
                    target=self._give_up, args=verdict, name="ray-on-spark closer", daemon=True
                ).start()
                return
            before = time.thread_time()
            self._tick()
            rest = (time.thread_time() - before) / _SHARE_OF_A_CORE
            self._head.process.wait(min(max(_TICK, rest), _LONGEST_TICK), self._alarm)

    def _reason_to_close(self) -> tuple[str, bool] | None:
        if self._head.process.ended:
            return self._head.obituary(), True
        if self._controller.spark.is_stopped():
            if self._controller.spark.was_stopped_by_user():
                return "Spark has stopped.", False
            return "Spark died: its JVM or its application was ended from outside.", True
        if why := self._why_no_worker_can_come():
            return why, True
        limit = self._idle_limit
        if limit is not None and time.monotonic() - self._controller.last_ray_activity > limit:
            away = self._platform.seconds_since_user_activity()
            if away is not None and away > limit:
                return f"Neither the notebook nor Ray was used for {limit / 60:g} minutes.", False
        return None

    def _why_no_worker_can_come(self) -> str | None:
        """Ray's calls would wait for one for ever."""
        status = self._controller.latest
        if status and (error := self._head.broken_parts.get("autoscaler")):
            short = any(group.running < group.min_workers for group in status.groups)
            if short or any(it.verdict == "scaling" for it in status.all_demand()):
                return f"Ray's autoscaler cannot run, and workers are needed. {error}"
        return hopeless_launches(self._controller.registry, self._controller.plan.groups)

    def _tick(self) -> None:
        try:
            self._each_tick()
            self._head.folder.rewrite_missing()
            self._head.look_for_problems()
            for death, error in self._head.autoscaler_deaths():
                message = f"Ray's autoscaler {death} and is being restarted. {error}"
                self._events.record("autoscaler_restarted", message.strip())
            self._controller.tick(self._head.as_node(), may_lend=self.started_up)
        except HeadUnavailable:
            _log.debug("The head missed a tick", exc_info=True)
        except Exception:
            if not self._controller.spark.is_stopped():
                _log.exception("A look at the cluster failed; trying again")
