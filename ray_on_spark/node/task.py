"""The Spark task that holds a slot for a Ray worker and owns its node."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
from typing import Any

from . import checkin, host, logs, processes
from .environment import from_spark_task
from .owner import NodeProcess, readable
from .ray_private.kinds import UnsupportedRay
from .spec import NodeSpec

_RETRY_SECONDS = 1.0
_SECONDS_BETWEEN_LOOKS = 5.0


def run(fields: dict[str, Any], task_facts: dict[str, Any]) -> str:
    """Returns a problem that the job server could not be told. Raising would make Spark retry."""
    spec = NodeSpec(**fields)
    spec.attempt = task_facts["id"]
    try:
        spec.ip = checkin.own_address(spec)
    except OSError as error:
        return host.unreachable(spec.server_host, spec.server_port, error)
    gpus = task_facts["gpus"][: spec.gpus]
    inherited = from_spark_task(os.environ, spec.kept_variables, task_facts["paths"], gpus)
    family = socket.AF_INET6 if ":" in spec.ip else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as wakeup:
        wakeup.bind((spec.ip, 0))
        wakeup.setblocking(False)
        with contextlib.suppress(checkin.OwnerGone):
            task = _Task(spec, wakeup)
            if task.wait_for_turn():
                return checkin.report_exit(spec, task.run_node(inherited))
    return ""


class _Task:
    def __init__(self, spec: NodeSpec, wakeup: socket.socket) -> None:
        self._spec = spec
        self._wakeup = wakeup
        self._was_ever_woken = False  # a firewall may drop the datagrams

    def wait_for_turn(self) -> bool:
        while (reply := self._check_in())["action"] == "wait":
            readable(reply["interval"], self._wakeup)
        return bool(reply["action"] == "run")

    def run_node(self, inherited: dict[str, str]) -> dict[str, Any]:
        if problem := host.ray_problem(self._spec.ray_version, host.ray_version(), sys.executable):
            return {"cause": "launch failed", "detail": problem}
        try:
            self._spec.executor_pid = processes.executor_pid()
            with contextlib.closing(NodeProcess(self._spec)) as node:
                node.start(inherited)
                self._attend(node)
        except OSError as error:
            return {"cause": "launch failed", "detail": host.folder_problem(error)}
        except UnsupportedRay as error:
            return {"cause": "launch failed", "detail": str(error)}
        return node.ended or {"cause": None}

    def _attend(self, node: NodeProcess) -> None:
        send_logs = False
        while not node.ended:
            spilled = node.spilled()
            reply = self._check_in(
                ray_node_id=node.ready and node.ready["ray_node_id"],
                problems=node.problems,
                **spilled,
                log_tail=logs.summary(node.folder) if send_logs else None,
            )
            if reply["action"] == "stop":
                node.ask_to_stop(at_once=reply["at_once"])
                return
            if not (send_logs := reply.get("send_logs", False)):
                self._rest(node, reply, spilled)

    def _rest(self, node: NodeProcess, reply: dict[str, Any], told: dict[str, Any]) -> None:
        """A large cluster's check-ins are too far apart to notice a dead driver by."""
        soonest = reply["interval"]
        latest = max(soonest, reply.get("quiet_interval", 0) if self._was_ever_woken else 0)
        rested = 0.0
        while not node.wait(min(latest - rested, _SECONDS_BETWEEN_LOOKS), self._wakeup):
            rested += _SECONDS_BETWEEN_LOOKS
            if rested >= latest or (rested >= soonest and node.spilled() != told):
                return
            if node.ready:
                checkin.check_head(self._spec)

    def _check_in(self, **news: Any) -> dict[str, Any]:
        # Bounded, so that a stream of datagrams cannot keep the task here.
        with contextlib.suppress(BlockingIOError):
            for _ in range(100):
                self._wakeup.recv(1)
                self._was_ever_woken = True
        reply = checkin.post(
            self._spec,
            "check_in",
            host=socket.gethostname(),
            host_cores=host.usable_cores(),
            wakeup_port=self._wakeup.getsockname()[1],
            **news,
        )
        if reply is None:
            time.sleep(_RETRY_SECONDS)
        return reply or {"action": "wait", "interval": 0}
