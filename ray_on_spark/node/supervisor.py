"""The supervisor: the ancestor of all of a node's Ray processes, which cleans up after them.

It is a separate process because its owner can be killed without warning: Spark ends a cancelled
task with SIGKILL, and a driver can crash.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from . import checkin, log_collection, logs, processes, stable_links
from .folder import NodeFolder
from .folder_repair import FolderRepair
from .processes import describe_exit, readable
from .spec import NodeSpec

_OWNER = 0  # stdin is the pipe from the owner
_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_CHECKS = 1.0
_SECONDS_TO_BOOT = 300
_SECONDS_FOR_RAYLET_TO_EXIT = 3
_SECONDS_TO_DISCONNECT = 12
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

# A handler only records its signal. An exception could be swallowed, or interrupt the clean-up.
_signals: list[str] = []


def main() -> None:
    processes.leave_group_and_terminal()
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda received, _: _signals.append(signal.Signals(received).name))
    owner = os.getppid()
    if line := _read_spec():
        Supervisor(line, owner).run()


def _read_spec() -> bytes:
    # Unbuffered, so that a stop request right behind the spec stays in the pipe.
    with open(_OWNER, "rb", buffering=0, closefd=False) as pipe:
        return pipe.readline()


class Supervisor:
    """Runs one node, and removes every trace of it however it ends.

    It goes through three phases:

    1. Booting. It starts `boot.py`, and waits for it to name the node's vital processes, which are
       those that the node cannot work without: the raylet, and on the head the GCS and head proxy.
    2. Running. It watches the vital processes, its owner, the Spark executor and signals.
    3. Cleaning up. It kills its descendants, copies the logs if asked to, and removes the folder.

    The owner writes to its stdin: the `NodeSpec`, and later "stop", or "kill" to stop at once. It
    answers on stdout with lines of JSON, each of which has one of these keys:

    - "ready": Ray is up. The value has the node's Ray id, the GCS's address and the spill folders.
    - "problems": the current list of what is wrong on a node that still runs.
    - "ended": the exit report. Its "cause" is None after an orderly exit, and otherwise comes with
      a "detail" and a "log_tail". If a worker's owner is gone, this goes to the job server instead.
    """

    def __init__(self, spec_line: bytes, owner: int) -> None:
        self._spec_line = spec_line
        self._spec = NodeSpec(**json.loads(spec_line))
        self._owner = owner
        self._owner_gone = False
        self._folder = NodeFolder(self._spec.folder)
        self._repair = FolderRepair(self._folder)
        self._vital: dict[str, int] = {}  # pids by name; empty while the node is booting
        self._exit_codes: dict[int, int] = {}
        self._memory_kills = processes.out_of_memory_kills()
        self._began = time.monotonic()
        self._address = ""
        self._published = self._made_stable_dir = self._has_log_monitor = False
        self._problems: list[str] = []

    def run(self) -> None:
        self._folder.hold()
        processes.adopt_orphans()
        try:
            report = self._watch()
        except Exception as error:
            report = {"cause": "crashed", "detail": f"Its supervisor failed: {error!r}."}
        if report["cause"]:
            report["log_tail"] = logs.summary(self._folder, lines=8)
        if self._spec.is_head and self._vital and report["cause"] and not self._owner_gone:
            # Ray can end a driver whose raylet vanishes, so the owner gets to disconnect first.
            self._report(ended=report)
            if readable(_SECONDS_TO_DISCONNECT, _OWNER) and not os.read(_OWNER, 16):
                self._print_to_drivers_stderr(f"The Ray head died. {report['detail']}")
        processes.kill_descendants()
        if problem := log_collection.collect(self._folder, self._spec):
            report["log_problem"] = problem
        stable_links.withdraw(self._folder, self._spec.stable_dir, self._made_stable_dir)
        if self._spec.address_file:  # for an owner that was killed
            stable_links.withdraw_address(Path(self._spec.address_file), self._address)
        self._folder.remove()
        if not self._owner_gone:
            self._report(ended=report)
        elif not self._spec.is_head:
            checkin.report_exit(self._spec, report)

    def _watch(self) -> dict[str, Any]:
        """Boots and watches the node. Returns the exit report as soon as the node must end."""
        boot, boot_reports = self._start_boot()
        deadline, next_check = self._began + _SECONDS_TO_BOOT, 0.0
        while True:
            ready = readable(_POLL_SECONDS, _OWNER, *([] if self._vital else [boot_reports]))
            request = os.read(_OWNER, 16) if _OWNER in ready else None
            # A forked child of the owner keeps the pipe open, so the parent's pid is checked too.
            self._owner_gone = request == b"" or os.getppid() != self._owner
            if self._vital and (death := self._find_death()):
                return death
            if self._owner_gone or self._executor_is_gone():
                return self._stop_unasked(self._owner_death_report())
            if request:
                # If one of Ray's agents has died, the autoscaler may ask for this stop before the
                # raylet has exited. The agent's death is then the real cause.
                if not self._spec.is_head and (failure := self._ray_agent_failure()):
                    return failure
                if request != b"kill\n":
                    self._stop_raylet_gracefully()
                return {"cause": None}
            if _signals:
                detail = f"Its supervisor was sent {_signals[0]}."
                return self._stop_unasked({"cause": "terminated from outside", "detail": detail})
            if self._vital and time.monotonic() >= next_check:
                next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
                if failure := self._check_health():
                    return self._stop_unasked(failure)
            if boot_reports in ready:
                report = json.loads(boot_reports.readline() or b"{}")
                if "ready" not in report:
                    return self._boot_failure(boot, report)
                self._vital, self._address = report["vital"], report["ready"]["address"]
                self._has_log_monitor = report.get("is_log_monitor", False)
                self._check_health()
                self._report(ready=report["ready"])
            # `ray start` would wait half a minute for a raylet that has already exited.
            if not self._vital and (failure := self._ray_agent_failure()):
                return failure
            if not self._vital and time.monotonic() > deadline:
                return {"cause": "launch failed", "detail": f"Not up after {_SECONDS_TO_BOOT} s."}

    def _check_health(self) -> dict[str, Any] | None:
        """Repairs the folder and its links, and reports problems that kill no vital process.

        Returns an exit report if the node is of no use.
        """
        folder, problems = self._folder, []
        self._repair.run()
        if stable_dir := self._spec.stable_dir:
            try:
                self._publish_links(stable_dir)
            except OSError as error:
                problems.append(f"Its files cannot be linked from {stable_dir}: {error.strerror}.")
        if cause := logs.broken_python_workers(folder):
            problems.append(f"Its Python workers cannot start. {cause}")
            if not self._spec.is_head:
                return {"cause": "launch failed", "detail": problems[-1]}
        if self._has_log_monitor and not processes.is_running(self._boot.pid):
            cause = logs.fatal_error([folder.ray_logs / "log_monitor.log", folder.launch_log])
            problems.append(f"Its log monitor died, so what its tasks print is not shown. {cause}")
        if logs.has_killed_for_memory(folder):
            problems.append(
                f"Ray has killed a task or actor for memory. {self._spec.memory_advice}"
            )
        if problems != self._problems:
            self._problems = problems
            self._report(problems=[it.strip() for it in problems])
        return None

    def _publish_links(self, stable_dir: str) -> None:
        take_over, self._published = self._spec.is_head and not self._published, True
        is_open = not (self._spec.ray_token or self._spec.has_tls)
        self._made_stable_dir |= stable_links.publish(self._folder, stable_dir, take_over, is_open)

    def _stop_unasked(self, report: dict[str, Any]) -> dict[str, Any]:
        """Reports the cause before stopping, because Ray will only say that it got SIGTERM."""
        if not self._spec.is_head:
            with contextlib.suppress(checkin.DriverGone):
                tail = logs.summary(self._folder, lines=8)
                checkin.post(self._spec, "report_exit", **report, log_tail=tail, cleared=False)
        self._stop_raylet_gracefully()
        return report

    def _start_boot(self) -> tuple[subprocess.Popen[bytes], Any]:
        """Returns the process, and the pipe on which it sends its one report."""
        read_end, write_end = os.pipe()
        self._boot = boot = subprocess.Popen(
            [sys.executable, str(self._folder.code), "boot", str(write_end)],
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            pass_fds=[write_end],
        )
        os.close(write_end)
        assert boot.stdin
        with contextlib.suppress(BrokenPipeError), boot.stdin:
            boot.stdin.write(self._spec_line)
        return boot, os.fdopen(read_end, "rb")

    def _boot_failure(
        self, boot: subprocess.Popen[bytes], report: dict[str, Any]
    ) -> dict[str, Any]:
        code = boot.wait()
        detail = report.get("error") or f"`ray start` {describe_exit(code)}."
        if "cause" not in report and (failed := logs.failed_ray_agent(self._folder)):
            detail = f"Its {failed[0]} died. {failed[1]}".strip()
        return {"cause": report.get("cause", "launch failed"), "detail": detail, "exit_code": code}

    def _find_death(self) -> dict[str, Any] | None:
        """Returns an exit report if a vital process has died."""
        dead = [(name, pid) for name, pid in self._vital.items() if not processes.is_running(pid)]
        self._exit_codes = processes.reap() | {
            pid: code for pid, code in self._exit_codes.items() if pid in self._vital.values()
        }
        if not dead:
            return None
        name, pid = dead[0]
        code = self._exit_codes.get(pid, processes.unreaped_exit_code(pid))
        if name == "raylet" and (failure := self._ray_agent_failure()):
            return failure
        is_orderly = not code or (code == 1 and logs.began_orderly_exit(self._folder))
        if is_orderly and not self._spec.is_head:
            return {"cause": None}
        killed = code == -signal.SIGKILL
        advice = self._spec.memory_advice
        is_oom = killed and processes.out_of_memory_kills() > self._memory_kills
        return {
            "cause": "out of memory" if is_oom else "crashed",
            "detail": f"Its {name} {describe_exit(code)}.{f' {advice}' if is_oom else ''}",
            "exit_code": code,
        }

    def _ray_agent_failure(self) -> dict[str, Any] | None:
        """A raylet exits when Ray's dashboard agent or runtime-env agent dies."""
        if not (failed := logs.failed_ray_agent(self._folder)):
            return None
        agent, error = failed
        at_start = error and time.monotonic() - self._began < _SECONDS_TO_BOOT
        return {
            "cause": "launch failed" if at_start else "crashed",
            "detail": f"Its {agent} died, and took the raylet with it. {error}".strip(),
        }

    def _stop_raylet_gracefully(self) -> None:
        """On SIGTERM a raylet tells the GCS, which would otherwise take seconds to notice."""
        if self._spec.is_head or "raylet" not in self._vital:
            return
        raylet, deadline = self._vital["raylet"], time.monotonic() + _SECONDS_FOR_RAYLET_TO_EXIT
        if raylet not in self._exit_codes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(raylet, signal.SIGTERM)
        while processes.is_running(raylet) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _executor_is_gone(self) -> bool:
        return bool(pid := self._spec.executor_pid) and not processes.is_running(pid or 0)

    def _owner_death_report(self) -> dict[str, Any]:
        if self._executor_is_gone():
            return {"cause": "executor lost", "detail": "Its Spark executor died."}
        if self._spec.outlives_task:
            return {"cause": "crashed", "detail": "Its node agent died."}
        return {"cause": "task killed", "detail": "The Python worker of its Spark task died."}

    def _print_to_drivers_stderr(self, text: str) -> None:
        """For when Ray has terminated the driver without printing why."""
        if self._spec.owner_stderr is not None:
            with contextlib.suppress(OSError):
                os.write(self._spec.owner_stderr, f"ray-on-spark: {text}\n".encode())

    def _report(self, **report: Any) -> None:
        with contextlib.suppress(OSError), open(1, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(report).encode() + b"\n")
