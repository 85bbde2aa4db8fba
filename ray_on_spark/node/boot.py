"""The boot process: it runs `ray start` in its own interpreter, and reports to the supervisor.

Importing Ray is slow, so the process then stays to do a second job. On the head it becomes the
head proxy, and on a worker it becomes Ray's log monitor.
"""

from __future__ import annotations

import difflib
import functools
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import IO, Any, NoReturn

from .command import DASHBOARD_GRPC_PORT, as_arguments, start_options
from .folder import NodeFolder
from .ports import wait_for_listener
from .prefork import keep_from_copies
from .ray_compat import catalog
from .ray_compat.dashboard_variables import with_service_variables
from .ray_compat.features import require, warning_about
from .ray_compat.gcs import Gcs
from .ray_compat.installation import UnsupportedRay
from .ray_compat.preforked_services import PreforkedServices
from .ray_compat.start_command import StartCommand
from .spec import NodeSpec

_SECONDS_FOR_AN_AGENT = 20


def main() -> None:
    spec = NodeSpec(**json.load(sys.stdin))
    os.set_inheritable(_pipe_to_supervisor().fileno(), False)
    keep_from_copies(_pipe_to_supervisor())
    own_pid = os.getpid()
    try:
        carry_on = _boot(spec)
    except UnsupportedRay as error:
        _report(cause="launch failed", error=str(error))
        _exit(1)
    except Exception as error:
        if os.getpid() != own_pid:  # a service has failed in a preforked copy of this process
            raise
        traceback.print_exc()
        _report(error=f"{type(error).__name__}: {error}"[:2000])
        _exit(1)
    carry_on()
    _exit(0)


def _boot(spec: NodeSpec) -> Callable[[], None]:
    """Starts the node and reports it as ready. Returns what this process does next."""
    options, folder = start_options(spec), NodeFolder(spec.folder)
    preforked = PreforkedServices(spec, options)  # first: what is imported later is not for copies
    command = StartCommand()
    if DASHBOARD_GRPC_PORT not in command.options:
        options.pop(DASHBOARD_GRPC_PORT, None)
    command.require_options(options.keys() - spec.options.keys())
    arguments = _checked(command, options, "head" if spec.is_head else "worker")
    if spec.is_head:
        require(catalog.needed(spec.autoscaler))
        _checked(command, spec.worker_options, "worker")
    else:
        _wait_for_head(spec)
    with with_service_variables(folder.path):
        node = command.run(arguments, str(folder.ray), spec, preforked)
    ready: dict[str, Any] = {
        "ray_node_id": node.ray_node_id,
        "address": node.gcs_address,
        "spill_folders": [os.path.realpath(it) for it in node.spill_folders],
    }
    if spec.is_head:
        from .head.proxy import HeadProxy  # only here: a node compiles all that it imports

        _wait_for_agents(node.ip_address(), spec.ports)
        proxy = HeadProxy(spec, node, preforked)
        ready["warning"] = warning_about(catalog.optional(spec.autoscaler))
        _report(ready=ready, vital={**node.vital_pids, "proxy": os.getpid()})
        return proxy.serve
    _report(ready=ready, vital=node.vital_pids, is_log_monitor=node.needs_log_monitor)
    return node.become_log_monitor


def _checked(command: StartCommand, options: dict[str, Any], kind: str) -> list[str]:
    """Returns the options as arguments. If one is invalid, reports that and exits."""
    arguments = as_arguments(options, command.flags)
    problem = None
    for name in options.keys() - command.options:
        close = difflib.get_close_matches(name, command.options, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else "`ray start --help` lists its options."
        problem = f"`ray start` has no option {name!r}. {hint}"
    if problem := problem or command.problem_with(arguments):
        _report(cause="bad option", error=f"{kind}_node_options: {problem}")
        _exit(2)
    return arguments


def _wait_for_head(spec: NodeSpec) -> None:
    """Ray 2.61 would wait too, but in sleeps of one and two seconds.

    The supervisor limits how long this may take.
    """
    wait_for_listener(spec.server_host, spec.gcs_port, timeout=float("inf"))
    gcs = Gcs(spec.gcs_address)
    while not gcs.has_nodes():
        time.sleep(0.03)


def _wait_for_agents(host: str, ports: dict[str, int]) -> None:
    """An agent that cannot start takes the raylet with it, and that would abort a `ray.init()`.

    Meanwhile the supervisor watches for such a failure, and the workers boot.
    """
    # Without these libraries, Ray runs a minimal dashboard agent that has no port.
    is_full = "ray.dashboard.optional_deps" in sys.modules
    for name in ["runtime_env_agent_port", *(["dashboard_agent_listen_port"] * is_full)]:
        wait_for_listener(host, ports[name], timeout=_SECONDS_FOR_AN_AGENT)


def _report(**report: Any) -> None:
    _pipe_to_supervisor().write(json.dumps(report).encode() + b"\n")
    _pipe_to_supervisor().flush()


@functools.cache
def _pipe_to_supervisor() -> IO[bytes]:
    return os.fdopen(int(sys.argv[2]), "wb")


def _exit(code: int) -> NoReturn:
    # Skips half a second of interpreter shutdown.
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)
