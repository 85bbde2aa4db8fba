"""A worker's first Spark task: it claims the node, starts its keeper, and holds a slot for it.

The Spark task that holds a slot for a worker which is already there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import threading
from typing import Any

from . import checkin, host, logs, processes, tls
from .agent import NodeAgent
from .environment import from_spark_task, node_environment
from .folder import NodeFolder
from .owner import write_code
from .processes import describe_exit
from .ray_compat.installation import UnsupportedRay
from .spec import NodeSpec


def hold(fields: dict[str, Any], path: str, tasks: int, task_facts: dict[str, Any]) -> str:
    """`path` is the keeper's socket. Returns a problem, as `task.run` does."""
    if fields["executor"] and (here := processes.executor()[1]) != tuple(fields["executor"]):
        return _own_up(fields | {"executor": here, "attempt": task_facts["id"]})
    with socket.socket(socket.AF_UNIX) as keeper:
        try:
            keeper.connect(path)
            keeper.sendall(f"{fields['turn']} {tasks}".encode())
        except OSError as error:
            return f"Its new Spark task cannot reach it at {path}: {error}."
        return wait_for_release(keeper) or ""


def wait_for_release(keeper: socket.socket) -> str | None:
    """None if the keeper died."""
    with contextlib.suppress(OSError), keeper.makefile(encoding="utf-8") as lines:
        if line := lines.readline():
            return line.strip()
    return None


def _own_up(fields: dict[str, Any]) -> str:
    """To being on another executor, and leave when told: it may be a speculative copy."""
    from . import checkin  # not before, since a hand-over waits for this task's imports
    from .spec import NodeSpec

    spec = NodeSpec(**fields)
    with contextlib.suppress(OSError, checkin.OwnerGone):
        spec.ip = checkin.own_address(spec)
        with checkin.Caller.listening(spec) as caller:
            caller.wait_for_turn()
    return ""


def run(fields: dict[str, Any], task_facts: dict[str, Any]) -> str:
    """Returns a problem that the job server could not be told. Raising would make Spark retry."""
    spec = NodeSpec(**fields)
    spec.attempt = task_facts["id"]
    try:
        spec.ip = checkin.own_address(spec)
    except OSError as error:
        return host.unreachable(spec.server_host, spec.server_port, error)
    problem = host.ray_problem(spec.ray_version, host.ray_version(), sys.executable)
    try:
        spec.executor_pid, found = processes.executor()
    except UnsupportedRay as error:
        problem, found = problem or str(error), None
    spec.executor = spec.executor or found  # in local mode it is given
    spec.outlives_task &= bool(spec.executor and spec.executor_pid)
    if spec.users_tls_files:
        spec.users_tls_files = tls.users_files_here(spec.env, os.environ, spec.users_tls_files)
    gpus = task_facts["gpus"][: spec.gpus]
    inherited = from_spark_task(os.environ, spec.kept_variables, task_facts["paths"], gpus)
    with contextlib.suppress(checkin.OwnerGone), checkin.Caller.listening(spec) as caller:
        if not caller.wait_for_turn():
            return ""
        if not problem and not spec.outlives_task:
            return checkin.report_exit(spec, NodeAgent(spec, caller).run(inherited))
        try:
            if not problem:
                return _hold_for_new_keeper(spec, caller, inherited)
        except OSError as error:
            problem = host.folder_problem(error)
        return checkin.report_exit(spec, {"cause": "launch failed", "detail": problem})
    return ""


def _hold_for_new_keeper(spec: NodeSpec, caller: checkin.Caller, inherited: dict[str, str]) -> str:
    ours, theirs = socket.socketpair()
    with ours, theirs, contextlib.ExitStack() as stack:
        folder = NodeFolder.create(spec.temp_root)
        stack.callback(folder.leave)
        spec.folder = str(folder.path)
        write_code(folder)
        sockets = [caller.fileno(), theirs.fileno()]
        with folder.launch_log.open("ab") as launch_log:
            keeper = subprocess.Popen(
                [sys.executable, str(folder.code), "agent"],
                stdin=subprocess.PIPE,
                stdout=launch_log,
                stderr=launch_log,
                pass_fds=sockets,
                env=node_environment(spec, inherited),
            )
        theirs.close()
        given = {"spec": dataclasses.asdict(spec), "was_ever_woken": caller.was_ever_woken}
        # Spark reuses this process, which so stays the keeper's parent and must reap it.
        given_text = json.dumps(given | {"sockets": sockets}).encode()
        threading.Thread(target=keeper.communicate, args=(given_text,), daemon=True).start()
        if (text := wait_for_release(ours)) is not None:
            return text
        return f"Its keeper {describe_exit(keeper.wait())}.\n{logs.tail(folder.launch_log)}".strip()
