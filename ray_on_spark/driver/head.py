"""Starts the Ray head on the driver's host, and talks to it."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Client
from typing import Any

from ray_on_spark_server.nodes import Heartbeat, Node, State

from ..control.load import Tallies
from ..control.ray_client import HeadUnavailable
from ..control.state import HeadView
from ..errors import ConfigError, StartupError
from ..node import host, logs
from ..node.environment import python_path
from ..node.folder import NodeFolder
from ..node.head.proxy import CALL, REPLY, CordonCall, DrainCall, receive_signed, send_signed
from ..node.owner import NodeProcess
from ..node.ports import NoFreePort
from ..node.processes import readable
from ..node.spec import HEAD, NodeSpec

_CALL_SECONDS = 8.0
_LOG_BYTES = 64 * 1024
_LOGS = {
    "autoscaler": ("autoscaler/monitor.log", "autoscaler/monitor.err"),
    "client server": ("ray_client_server.err",),
    "dashboard": ("dashboard.log", "dashboard.err"),
    "gcs": ("gcs_server.out", "gcs_server.err"),
    "log monitor": ("log_monitor.err",),
}


@contextlib.contextmanager
def started_head(
    spec: NodeSpec,
    added_paths: list[str],
    variables: Callable[[Callable[[], int]], dict[str, str]],
    prepare: Callable[[NodeFolder], None],
    on_report: Callable[[], object],
) -> Iterator[Head]:
    """Yields the head while it is still booting, and stops it afterwards.

    `added_paths` go on its PYTHONPATH. `variables` makes its environment variables, given a
    function that reserves a port. `prepare` writes files into its folder before it starts, and
    `on_report` is called whenever its supervisor reports.
    """
    with contextlib.ExitStack() as stack:
        try:
            process = NodeProcess(spec)
            stack.callback(process.close)
            prepare(process.folder)
            paths = python_path(added_paths, os.environ.get("PYTHONPATH", ""))
            own = variables(process.ports.reserve)
            process.start({**os.environ, **own, "PYTHONPATH": paths})
        except OSError as error:
            raise StartupError(host.folder_problem(error)) from None
        except NoFreePort as error:
            raise StartupError(str(error)) from None
        head = Head(process, metrics_port=int(own["AUTOSCALER_METRIC_PORT"]))
        stop_reader, stop_writer = (stack.enter_context(it) for it in socket.socketpair())
        listener = threading.Thread(
            target=head.listen, args=(stop_reader, on_report), name="ray-on-spark head", daemon=True
        )
        listener.start()
        stack.callback(listener.join)
        stack.callback(stop_writer.send, b"!")
        yield head


class Head:
    """The driver's handle of the head, which it reaches in two ways.

    The head's supervisor reports through a pipe when the head is ready and when it has ended. The
    head's proxy answers calls about Ray's state, so that this process need not connect to Ray.
    """

    def __init__(self, process: NodeProcess, metrics_port: int) -> None:
        self.spec = process.spec
        self.folder = process.folder
        self.metrics_port = metrics_port
        self.client_port = process.spec.ports["ray_client_server_port"]
        self.upload_reports = process.upload_reports
        self._process = process
        self._reported = threading.Condition()
        self._host = socket.gethostname()
        self._spilled: Mapping[str, Any] = {}
        self._created_at = self._heard_at = time.monotonic()

    def listen(self, stop: socket.socket, on_report: Callable[[], object]) -> None:
        """Reads the supervisor's reports, until the head ends or `stop` is readable."""
        while not self._process.ended and stop not in readable(None, self._process, stop):
            self._read_reports()
            on_report()

    def reserve_port(self) -> int:
        """Finds a port in the cluster's range for a server in this process."""
        try:
            return self._process.ports.reserve()
        except NoFreePort as error:
            raise StartupError(str(error)) from None

    def wait_until_ready(self, deadline: float) -> str:
        """Returns the head's address."""
        process = self._process
        with self._reported:
            self._reported.wait_for(
                lambda: process.ready or process.ended, deadline - time.monotonic()
            )
        if process.ended and process.ended["cause"] == "bad option":
            raise ConfigError(process.ended["detail"])
        if process.ended:
            raise StartupError(f"The Ray head did not start. {self._failure()}")
        if not process.ready:
            raise StartupError(
                "The Ray head was not up in time. Raise startup_timeout.\n"
                + logs.summary(self.folder, lines=8)
            )
        return str(process.ready["address"])

    def view(self) -> HeadView:
        """The head as the control loop sees it, from the reports so far."""
        exit_reason = f"The Ray head died. {self._failure()}" if self._process.ended else ""
        if not (ready := self._process.ready):
            return HeadView(None, exit_reason)
        node = Node(
            node_id=HEAD,
            group=HEAD,
            spark_job_group_id="",
            created_at=self._created_at,
            state_since=self._created_at,
            state=State.RUNNING,
            host=self._host,
            ray_node_id=ready["ray_node_id"],
            heartbeat=Heartbeat(
                self._heard_at, problems=tuple(self._process.problems), **self._spilled
            ),
        )
        return HeadView(node, exit_reason)

    def exit_reason(self) -> str:
        """Why the head died, or "" if it lives. Reports that have just arrived are included."""
        self._read_reports()
        return self.view().exit_reason

    def wait_for_exit(self, timeout: float) -> None:
        """For a head that may have just died: its supervisor's report takes a moment to come."""
        with self._reported:
            self._reported.wait_for(lambda: self._process.ended, timeout)

    def log_problem(self) -> str:
        """Once it has stopped: why its logs could not be copied, or ""."""
        return str((self._process.ended or {}).get("log_problem", ""))

    def logs(self) -> dict[str, str]:
        tails = {
            name: "\n".join(
                logs.tail(self.folder.ray_logs / it, _LOG_BYTES) for it in files
            ).strip()
            for name, files in _LOGS.items()
        }
        return {HEAD: logs.summary(self.folder), **tails}

    def poll(
        self, drains: list[DrainCall], deaths_of: list[str], cordon_call: CordonCall
    ) -> Mapping[str, Any]:
        self._spilled = self._process.spilled()
        return self._call("poll", drains, deaths_of, cordon_call)

    def take_inventory(self, ray_node_ids: list[str], our_resource: str) -> Tallies:
        return self._call("take_inventory", ray_node_ids, our_resource)

    def start_services(self, within: float) -> None:
        self._call("start_services", within)

    def start_service(self, name: str) -> str | None:
        return self._call("start_service", name)

    def _failure(self) -> str:
        ended = self._process.ended or {}
        return f"{ended.get('detail', '')}\n{ended.get('log_tail', '')}".strip()

    def _read_reports(self) -> None:
        with self._reported:
            self._process.wait(0)
            self._reported.notify_all()

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            with Client(str(self.folder.proxy_socket), "AF_UNIX") as proxy:
                send_signed(proxy, (method, arguments), self.spec.secret, CALL)
                if not proxy.poll(_CALL_SECONDS):
                    raise TimeoutError(f"no reply in {_CALL_SECONDS:g} s")
                result, problem = receive_signed(proxy, self.spec.secret, REPLY)
        except (OSError, EOFError) as error:
            problem = repr(error)
        if problem:
            raise HeadUnavailable(f"The Ray head did not answer: {problem}")
        self._heard_at = time.monotonic()
        return result
