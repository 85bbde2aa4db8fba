"""The head proxy: the process through which the driver talks to the GCS and the raylets.

A GCS client terminates its process when the GCS goes away, so none may exist in the user's
process. The proxy also starts Ray's autoscaler, dashboard and client server.
"""

from __future__ import annotations

import hmac
import os
import pickle
import tempfile
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Listener
from typing import Any

from ..folder import NodeFolder
from ..ray_compat.gcs import Gcs
from ..ray_compat.preforked_services import PreforkedServices
from ..ray_compat.raylet import INVENTORY, RESERVATIONS, Directory, names_of, workload_of
from ..ray_compat.started_node import StartedNode
from ..spec import NodeSpec
from .autoscaler_process import AutoscalerProcess
from .cordons import Cordons, Order
from .inventory import Inventory
from .services import Services

_BACKLOG = 64
_DRAINS_AT_ONCE = 128  # a hung raylet blocks one thread until Ray declares it dead

# Signed with each message, so that a call cannot be sent back as its own reply.
CALL, REPLY = b"call", b"reply"

# Our node id, Ray's node id, whether to drain only if it is idle, and the reason.
DrainCall = tuple[str, str, bool, str]
# The fields of a cordon's `Order`.
CordonOrder = tuple[int, str, int, bool]
# The call's number, and each cordon's order by Ray's node id.
CordonCall = tuple[int, dict[str, CordonOrder]]


class HeadProxy:
    """Serves the driver on a Unix socket in the head's folder.

    Each connection carries one signed call: the name of a public method here, and its arguments.
    """

    def __init__(self, spec: NodeSpec, node: StartedNode, preforked: PreforkedServices) -> None:
        self._spec = spec
        self._node = node
        self._folder = NodeFolder(spec.folder)
        self._gcs = Gcs(node.gcs_address)
        self._cordons = Cordons(self._gcs.raylet_address, lambda it: names_of(it, node.gcs_address))
        self._has_cordons = RESERVATIONS.is_available()
        self._inventory: Inventory | None = None
        self._listener = Listener(str(self._folder.proxy_socket), "AF_UNIX", _BACKLOG)
        self._folder.proxy_socket.chmod(0o600)  # before the folder can be opened to others
        self._services = Services(spec, node, preforked)
        self._drainers = ThreadPoolExecutor(_DRAINS_AT_ONCE)
        self._drains_under_way: set[DrainCall] = set()
        self._drain_answers: list[tuple[str, bool, bool]] = []
        self._autoscaler = AutoscalerProcess(spec, node, preforked)

    def serve(self) -> None:
        """Never returns."""
        # The dashboard's processes make temp folders that they do not remove when killed.
        os.environ["TMPDIR"] = tempfile.tempdir = self._spec.folder
        env = dict(os.environ)
        # This process and the client server fork during gRPC calls: see dashboard_variables.py.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
        threading.Thread(target=self._autoscaler.keep_running, args=(env,), daemon=True).start()
        threading.Thread(target=self._services.run, daemon=True).start()
        while True:
            connection = self._listener.accept()
            threading.Thread(target=self._serve_call, args=(connection,), daemon=True).start()

    def poll(
        self, drains: list[DrainCall], deaths_of: list[str], cordons: CordonCall
    ) -> dict[str, Any]:
        """Starts drains, passes on cordon orders, and returns the state of the cluster.

        `deaths_of` lists our ids of the nodes whose cause of death the driver wants. This waits for
        no raylet, so the answer to a drain or a cordon order comes with a later poll.
        """
        reply: dict[str, Any] = {"drain_answers": _take_all(self._drain_answers), "deaths": {}}
        reply |= {"has_cordons": self._has_cordons, "cordon_answers": {}}
        for drain in set(drains) - self._drains_under_way:
            self._drains_under_way.add(drain)
            self._drainers.submit(self._drain, drain)
        try:
            if deaths_of:
                deaths = self._gcs.deaths()
                reply["deaths"] = {node_id: deaths.get(node_id) for node_id in deaths_of}
            load = self._gcs.load(self._spec.autoscaler)
            if self._has_cordons:
                orders = {name: Order(*it) for name, it in cordons[1].items()}
                answers = self._cordons.follow(cordons[0], orders, load["nodes"])
                reply["cordon_answers"] = {name: tuple(it) for name, it in answers.items()}
            reply |= {"load": load, "error": ""}
        except Exception as error:
            reply |= {"load": None, "error": f"{type(error).__name__}: {error}"}
        deaths_of_autoscaler = _take_all(self._autoscaler.deaths)
        return reply | {"broken_parts": self._problems(), "autoscaler_deaths": deaths_of_autoscaler}

    def take_inventory(self, ray_node_ids: list[str], our_resource: str) -> dict[str, Any]:
        """See `Inventory.take`."""
        # Created on first use, because gRPC is slow to import.
        if self._inventory is None and INVENTORY.is_available():
            directory = Directory(self._node.gcs_address)
            self._inventory = Inventory(self._gcs.raylet_address, workload_of, directory)
        return self._inventory.take(ray_node_ids, our_resource) if self._inventory else {}

    def start_services(self, within: float) -> None:
        """See `Services.start_within`."""
        self._services.start_within(within)

    def start_service(self, name: str) -> str | None:
        """See `Services.start_now`."""
        return self._services.start_now(name)

    def _problems(self) -> dict[str, str]:
        """The error of each part of the head that does not work, by name."""
        found = self._services.problems()
        if error := self._autoscaler.problem():
            found["autoscaler"] = error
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

    def _serve_call(self, connection: Connection) -> None:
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


def send_signed(connection: Connection, message: Any, secret: str, kind: bytes) -> None:
    pickled = pickle.dumps(message)
    connection.send_bytes(_signature(pickled, secret, kind) + pickled)


def receive_signed(connection: Connection, secret: str, kind: bytes) -> Any:
    """Checks the signature before unpickling, because unpickling runs code.

    The socket's permissions are not enough: if a temp-file cleaner deletes its path, another user
    can create that path again.
    """
    received = connection.recv_bytes()
    signature, pickled = received[:32], received[32:]
    if not hmac.compare_digest(signature, _signature(pickled, secret, kind)):
        raise PermissionError("the peer does not have this cluster's secret")
    return pickle.loads(pickled)


def _signature(pickled: bytes, secret: str, kind: bytes) -> bytes:
    return hmac.digest(secret.encode(), kind + pickled, "sha256")


def _take_all(items: list[Any]) -> list[Any]:
    """Empties a list to which another thread may be appending."""
    return [items.pop(0) for _ in range(len(items))]
