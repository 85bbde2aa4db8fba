"""The head's proxy: talks to the GCS for the driver, and keeps Ray's autoscaler running.

A GCS client ends its process when the GCS is gone, so none may live in the user's process.
"""

from __future__ import annotations

import hmac
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Listener
from typing import Any

from .. import processes
from ..environment import python_path
from ..folder import NodeFolder
from ..logs import error_of, fatal_error
from ..processes import describe_exit
from ..ray_compat.dashboard_variables import silent_dashboard
from ..ray_compat.gcs import Gcs
from ..ray_compat.raylet import INVENTORY, RESERVATIONS, Directory, names_of, workload_of
from ..ray_compat.started_node import StartedNode
from ..spec import HEAD_ID_VARIABLE, NodeSpec
from .cordons import Cordons, Order
from .inventory import Inventory

_LONGEST_RESTART_DELAY = 30
_CRASHES_TO_COUNT_AS_BROKEN = 3
_SPARE_CORES = 0.8
_WAITING_CALLS = 64
_DRAINS_AT_ONCE = 128  # a raylet that hangs holds one until Ray gives it up

# Signed with each message, so that a call cannot be sent back as its own reply.
CALL, REPLY = b"call", b"reply"

# The driver's id of a node, Ray's, whether only if it is idle, and why.
DrainCall = tuple[str, str, bool, str]
# The call's number, and by Ray's id of each node the fields of its gate's order.
CordonCall = tuple[int, dict[str, tuple[int, str]]]


class HeadProxy:
    """Its public methods, `serve` aside, are what the driver calls."""

    def __init__(self, spec: NodeSpec, node: StartedNode) -> None:
        self._spec = spec
        self._node = node
        self._folder = NodeFolder(spec.folder)
        self._gcs = Gcs(node.gcs_address)
        self._gates = Cordons(self._gcs.raylet_address, lambda it: names_of(it, node.gcs_address))
        self._has_gates = RESERVATIONS.is_available()
        self._census: Inventory | None = None
        self._listener = Listener(str(self._folder.proxy_socket), "AF_UNIX", _WAITING_CALLS)
        self._folder.proxy_socket.chmod(0o600)  # before the folder can be opened to others
        self._services_due = float("inf")
        self._services: dict[str, str] | None = None
        self._drainers = ThreadPoolExecutor(_DRAINS_AT_ONCE)
        self._drains_under_way: set[DrainCall] = set()
        self._drain_answers: list[tuple[str, bool, bool]] = []
        self._autoscaler_deaths: list[tuple[str, str]] = []  # how it ended, and any error
        self._autoscaler_crashes = 0  # in a row, each soon after its start
        self._autoscaler_error = ""

    def serve(self) -> None:
        # The dashboard's processes make temp folders that they do not remove when killed.
        os.environ["TMPDIR"] = tempfile.tempdir = self._spec.folder
        env = dict(os.environ)
        # This process and Ray's client server fork beside gRPC calls, which its handlers can crash.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        threading.Thread(target=self._keep_autoscaler_running, args=(env,), daemon=True).start()
        threading.Thread(target=self._run_services, daemon=True).start()
        while True:
            connection = self._listener.accept()
            threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def poll(
        self, drains: list[DrainCall], deaths_of: list[str], gates: CordonCall
    ) -> dict[str, Any]:
        """Waits for no raylet: what one says to a drain or a gate comes with a later look."""
        news: dict[str, Any] = {"drain_answers": _emptied(self._drain_answers), "deaths": {}}
        news |= {"has_cordons": self._has_gates, "cordon_answers": {}}
        for drain in set(drains) - self._drains_under_way:
            self._drains_under_way.add(drain)
            self._drainers.submit(self._drain, drain)
        try:
            if deaths_of:
                deaths = self._gcs.deaths()
                news["deaths"] = {node_id: deaths.get(node_id) for node_id in deaths_of}
            load = self._gcs.load(self._spec.autoscaler)
            if self._has_gates:
                orders = {name: Order(*it) for name, it in gates[1].items()}
                answers = self._gates.follow(gates[0], orders, load["nodes"])
                news["cordon_answers"] = {name: tuple(it) for name, it in answers.items()}
            news |= {"load": load, "error": ""}
        except Exception as error:
            news |= {"load": None, "error": f"{type(error).__name__}: {error}"}
        deaths_of_autoscaler = _emptied(self._autoscaler_deaths)
        return news | {"broken_parts": self._problems(), "autoscaler_deaths": deaths_of_autoscaler}

    def take_inventory(self, ray_node_ids: list[str], our_resource: str) -> dict[str, Any]:
        if self._census is None and INVENTORY.is_available():  # not before: gRPC is slow to import
            directory = Directory(self._node.gcs_address)
            self._census = Inventory(self._gcs.raylet_address, workload_of, directory)
        return self._census.take(ray_node_ids, our_resource) if self._census else {}

    def start_services(self, within: float) -> dict[str, str] | None:
        """None until the dashboard and client server are up; then the errors of any that failed."""
        self._services_due = min(self._services_due, time.monotonic() + within)
        return None if self._services is None else self._dead_services() | self._services

    def _problems(self) -> dict[str, str]:
        """By the name of each part that does not work."""
        found = self._dead_services() | (self._services or {})
        if self._autoscaler_crashes >= _CRASHES_TO_COUNT_AS_BROKEN:
            found["autoscaler"] = self._autoscaler_error
        return found

    def _drain(self, drain: DrainCall) -> None:
        node_id, ray_node_id, only_if_idle, why = drain
        try:
            accepted = self._gcs.drain(ray_node_id, only_if_idle, why)
            self._drain_answers.append((node_id, only_if_idle, accepted))
        except Exception:  # the driver asks again
            traceback.print_exc()
        finally:
            self._drains_under_way.discard(drain)

    def _dead_services(self) -> dict[str, str]:
        return {
            name: f"It {describe_exit(code)}. {error_of(self._folder, log)}".strip()
            for name, (log, code) in self._node.dead_services().items()
        }

    def _answer(self, connection: Connection) -> None:
        with connection:
            try:
                method, arguments = receive_signed(connection, self._spec.secret, CALL)
                try:
                    reply: tuple[Any, str | None] = (getattr(self, method)(*arguments), None)
                except Exception as error:
                    reply = (None, f"{type(error).__name__}: {error}")
                send_signed(connection, reply, self._spec.secret, REPLY)
            except (EOFError, OSError):
                pass  # the driver stopped waiting, or the caller was not the driver

    def _run_services(self) -> None:
        # Until they are due, they leave a busy host's cores to the workers and the first tasks.
        while time.monotonic() < self._services_due and processes.idle_cores(0.5) < _SPARE_CORES:
            pass
        errors = {}
        for name, start in self._node.deferred.items():
            try:
                if name == "dashboard" and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0":
                    if self._spec.dashboard_host is None:
                        continue  # its process would run only to report usage
                    os.environ.update(silent_dashboard(self._folder.path))
                start()
            except Exception as error:
                traceback.print_exc()
                errors[name] = error_of(self._folder, name) or str(error).strip()
        self._services = errors

    def _keep_autoscaler_running(self, env: dict[str, str]) -> None:
        while not self._folder.autoscaler_config.exists():
            time.sleep(0.02)
        # Out of sight of Ray's log monitor, which would print its warnings to the user every tick.
        logs = self._folder.ray_logs / "autoscaler"
        script = self._node.autoscaler_script(
            self._spec.autoscaler, self._folder.autoscaler_config, logs
        )
        # Not with -m, which would let the user's working folder shadow what Ray imports.
        entry = "from ray_on_spark.autoscaler.monitor import main; main()"
        command = [sys.executable, "-u", "-c", f"import sys; del sys.path[0]; {entry}", *script]
        env[HEAD_ID_VARIABLE] = self._node.ray_node_id
        env["PYTHONPATH"] = python_path(self._spec.launcher_path, env.get("PYTHONPATH", ""))
        delay = 0.0
        while True:
            logs.mkdir(parents=True, exist_ok=True)
            with (logs / "monitor.err").open("ab") as output:
                autoscaler = subprocess.Popen(command, env=env, stdout=output, stderr=output)
            try:
                code = autoscaler.wait(_LONGEST_RESTART_DELAY)
            except subprocess.TimeoutExpired:
                delay = self._autoscaler_crashes = 0
                code = autoscaler.wait()
            error = fatal_error([logs / "monitor.err"]) if code > 0 else ""
            self._autoscaler_error = f"It {describe_exit(code)}. {error}".strip()
            self._autoscaler_crashes = self._autoscaler_crashes + 1 if code >= 0 else 0
            self._autoscaler_deaths.append((describe_exit(code), error))
            time.sleep(delay)
            delay = min(_LONGEST_RESTART_DELAY, 2 * delay + 1)


def send_signed(connection: Connection, message: Any, secret: str, kind: bytes) -> None:
    pickled = pickle.dumps(message)
    connection.send_bytes(_signature(pickled, secret, kind) + pickled)


def receive_signed(connection: Connection, secret: str, kind: bytes) -> Any:
    """Unpickling runs code, and another user can take over a path in /tmp that was cleaned away."""
    received = connection.recv_bytes()
    signature, pickled = received[:32], received[32:]
    if not hmac.compare_digest(signature, _signature(pickled, secret, kind)):
        raise PermissionError("the peer does not have this cluster's secret")
    return pickle.loads(pickled)


def _signature(pickled: bytes, secret: str, kind: bytes) -> bytes:
    return hmac.digest(secret.encode(), kind + pickled, "sha256")


def _emptied(items: list[Any]) -> list[Any]:
    """Another thread may be adding to it."""
    return [items.pop(0) for _ in range(len(items))]
