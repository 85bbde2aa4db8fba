"""The Ray head, as the driver sees it."""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Mapping
from multiprocessing.connection import Client
from typing import Any

from ray_on_spark_server.nodes import Node, State

from ..autoscaler.scaler import HeadUnavailable
from ..control.load import Load
from ..errors import ConfigError, StartupError
from ..node import host, logs
from ..node.environment import python_path
from ..node.owner import NodeProcess
from ..node.spec import HEAD, NodeSpec

_CALL_SECONDS = 8.0
_SECONDS_FOR_A_REPORT = 3.0
_LOG_BYTES = 64 * 1024
_LOGS = {
    "autoscaler": ("autoscaler/monitor.log", "autoscaler/monitor.err"),
    "client server": ("ray_client_server.err",),
    "dashboard": ("dashboard.log", "dashboard.err"),
    "gcs": ("gcs_server.out", "gcs_server.err"),
    "log monitor": ("log_monitor.err",),
}


class Head:
    def __init__(self, spec: NodeSpec) -> None:
        try:
            self.process = NodeProcess(spec)
        except OSError as error:
            raise StartupError(host.folder_problem(error)) from None
        self.spec = spec
        self.folder = self.process.folder
        self.broken_parts: dict[str, str] = {}
        self._created_at = self._heard_at = time.monotonic()

    def start(self, added_paths: list[str], variables: Mapping[str, str]) -> None:
        paths = python_path(added_paths, os.environ.get("PYTHONPATH", ""))
        try:
            self.process.start({**os.environ, **variables, "PYTHONPATH": paths})
        except OSError as error:
            raise StartupError(host.folder_problem(error)) from None

    def wait_until_ready(self, deadline: float) -> None:
        process = self.process
        while not process.ready and not process.ended and time.monotonic() < deadline:
            process.wait(deadline - time.monotonic())
        if process.ended and process.ended["cause"] == "bad option":
            raise ConfigError(process.ended["detail"])
        if process.ended:
            raise StartupError(f"The Ray head did not start. {self.failure()}")
        if not process.ready:
            raise StartupError(
                "The Ray head was not up in time. Raise startup_timeout.\n"
                + logs.summary(self.folder, lines=8)
            )

    def failure(self) -> str:
        ended = self.process.ended or {}
        return f"{ended.get('detail', '')}\n{ended.get('log_tail', '')}".strip()

    def obituary(self) -> str:
        return f"The Ray head died. {self.failure()}"

    def cause_of_death(self) -> str:
        """Of a head that may have just died: its report takes a moment to come."""
        deadline = time.monotonic() + _SECONDS_FOR_A_REPORT
        while not self.process.ended and time.monotonic() < deadline:
            time.sleep(0.05)
        ended = self.process.ended or {}
        return f"The Ray head died. {ended['detail']}" if ended.get("cause") else ""

    @property
    def address(self) -> str:
        assert self.process.ready
        return str(self.process.ready["address"])

    @property
    def client_port(self) -> int:
        return self.spec.ports["ray_client_server_port"]

    def as_node(self) -> Node:
        assert self.process.ready
        return Node(
            node_id=HEAD,
            group=HEAD,
            spark_job_group_id="",
            created_at=self._created_at,
            state_since=self._created_at,
            state=State.RUNNING,
            host=socket.gethostname(),
            ray_node_id=self.process.ready["ray_node_id"],
            heard_at=self._heard_at,
            **self.process.spilled(),
            problems=(
                *self.process.problems,
                *(f"Its {part} does not work. {why}" for part, why in self.broken_parts.items()),
            ),
        )

    def logs(self) -> dict[str, str]:
        tails = {
            name: "\n".join(
                logs.tail(self.folder.ray_logs / it, _LOG_BYTES) for it in files
            ).strip()
            for name, files in _LOGS.items()
        }
        return {HEAD: logs.summary(self.folder), **tails}

    def load(self) -> Load:
        return Load.read(self._call("load"))

    def drain(self, ray_node_id: str, only_if_idle: bool, why: str) -> bool:
        return bool(self._call("drain", ray_node_id, only_if_idle, why))

    def death(self, node_id: str) -> tuple[str, str] | None:
        return self._call("death", node_id)

    def autoscaler_deaths(self) -> list[tuple[str, str]]:
        return self._call("autoscaler_deaths")

    def look_for_problems(self) -> None:
        self.broken_parts = self._call("problems")

    def start_services(self, within: float) -> dict[str, str] | None:
        return self._call("start_services", within)

    def _call(self, method: str, *arguments: Any) -> Any:
        # The socket is owner-only, which is what makes pickles safe here.
        try:
            with Client(str(self.folder.proxy_socket), "AF_UNIX") as proxy:
                proxy.send((method, arguments))
                if not proxy.poll(_CALL_SECONDS):
                    raise TimeoutError(f"no reply in {_CALL_SECONDS:g} s")
                result, problem = proxy.recv()
        except (OSError, EOFError) as error:
            problem = repr(error)
        if problem:
            raise HeadUnavailable(f"The Ray head did not answer: {problem}")
        self._heard_at = time.monotonic()
        return result
