"""The parent of all of one node's processes. It ends them when its owner goes, however it goes."""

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

from . import checkin, logs, processes, stable_links
from .folder import NodeFolder
from .folder_repair import FolderRepair
from .processes import describe_exit, readable
from .spec import NodeSpec

_TICK = 0.25
_SECONDS_BETWEEN_ROUNDS = 1.0
_SECONDS_TO_BOOT = 300
_SECONDS_FOR_GOODBYE = 3
_SECONDS_TO_DISCONNECT = 12
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)

_signals: list[str] = []  # only noted: an exception could be swallowed, or cut a clean-up short


def main() -> None:
    processes.leave_group_and_terminal()
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda heard, _: _signals.append(signal.Signals(heard).name))
    owner = os.getppid()
    if line := _read_spec():
        Supervisor(line, owner).run()


def _read_spec() -> bytes:
    # Unbuffered, so that a stop request right behind the spec stays in the pipe.
    with open(0, "rb", buffering=0, closefd=False) as pipe:
        return pipe.readline()


class Supervisor:
    def __init__(self, spec_line: bytes, owner: int) -> None:
        self._spec_line = spec_line
        self._spec = NodeSpec(**json.loads(spec_line))
        self._owner = owner
        self._owner_gone = False
        self._folder = NodeFolder(self._spec.folder)
        self._repair = FolderRepair(self._folder)
        self._vital: dict[str, int] = {}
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
            self._tell_owner(ended=report)
            if readable(_SECONDS_TO_DISCONNECT, 0) and not os.read(0, 16):
                self._speak_for_owner(f"The Ray head died. {report['detail']}")
        processes.kill_descendants()
        if problem := logs.collect(self._folder, self._spec):
            report["log_problem"] = problem
        stable_links.withdraw(self._folder, self._spec.stable_dir, self._made_stable_dir)
        if self._spec.address_file:  # for an owner that was killed
            stable_links.withdraw_address(Path(self._spec.address_file), self._address)
        self._folder.remove()
        if not self._owner_gone:
            self._tell_owner(ended=report)
        elif not self._spec.is_head:
            checkin.report_exit(self._spec, report)

    def _watch(self) -> dict[str, Any]:
        boot, boot_reports = self._start_boot()
        deadline, next_round = self._began + _SECONDS_TO_BOOT, 0.0
        while True:
            heard = readable(_TICK, 0, *([] if self._vital else [boot_reports]))
            request = os.read(0, 16) if 0 in heard else None
            # The parent's id, too: a forked child of the owner keeps the pipe open.
            self._owner_gone = request == b"" or os.getppid() != self._owner
            if self._vital and (death := self._find_death()):
                return death
            if self._owner_gone or self._executor_is_gone():
                return self._leave(self._why_owner_went())
            if request:
                # Ray asks for a node's removal while a raylet that lost its agent is still leaving.
                if not self._spec.is_head and (failure := self._agents_failure()):
                    return failure
                if request != b"kill\n":
                    self._let_raylet_say_goodbye()
                return {"cause": None}
            if _signals:
                detail = f"Its supervisor was sent {_signals[0]}."
                return self._leave({"cause": "terminated from outside", "detail": detail})
            if self._vital and time.monotonic() >= next_round:
                next_round = time.monotonic() + _SECONDS_BETWEEN_ROUNDS
                if failure := self._look_around():
                    return self._leave(failure)
            if boot_reports in heard:
                report = json.loads(boot_reports.readline() or b"{}")
                if "ready" not in report:
                    return self._failed_boot(boot, report)
                self._vital, self._address = report["vital"], report["ready"]["address"]
                self._has_log_monitor = report.get("is_log_monitor", False)
                self._look_around()
                self._tell_owner(ready=report["ready"])
            if not self._vital and time.monotonic() > deadline:
                return {"cause": "launch failed", "detail": f"Not up after {_SECONDS_TO_BOOT} s."}

    def _look_around(self) -> dict[str, Any] | None:
        """For what is amiss while every vital process lives."""
        folder, problems = self._folder, []
        self._repair.run()
        if stable_dir := self._spec.stable_dir:
            try:
                take_over = self._spec.is_head and not self._published
                is_open = not (self._spec.ray_token or self._spec.has_tls)
                self._made_stable_dir |= stable_links.publish(
                    folder, stable_dir, take_over, is_open
                )
            except OSError as denial:
                problems.append(f"Its files cannot be linked from {stable_dir}: {denial.strerror}.")
            self._published = True
        if error := logs.broken_python_workers(folder):
            problems.append(f"Its Python workers cannot start. {error}")
            if not self._spec.is_head:
                return {"cause": "launch failed", "detail": problems[-1]}
        if self._has_log_monitor and not processes.is_running(self._boot.pid):
            error = logs.fatal_error([folder.ray_logs / "log_monitor.log", folder.launch_log])
            problems.append(f"Its log monitor died, so what its tasks print is not shown. {error}")
        if logs.has_killed_for_memory(folder):
            problems.append(
                f"Ray has killed a task or actor for memory. {self._spec.memory_advice}"
            )
        if problems != self._problems:
            self._problems = problems
            self._tell_owner(problems=[it.strip() for it in problems])
        return None

    def _leave(self, report: dict[str, Any]) -> dict[str, Any]:
        """The cause goes first, since all that Ray will tell is that the raylet got SIGTERM."""
        if not self._spec.is_head:
            with contextlib.suppress(checkin.OwnerGone):
                tail = logs.summary(self._folder, lines=8)
                checkin.post(self._spec, "report_exit", **report, log_tail=tail, cleared=False)
        self._let_raylet_say_goodbye()
        return report

    def _start_boot(self) -> tuple[subprocess.Popen[bytes], Any]:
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

    def _failed_boot(self, boot: subprocess.Popen[bytes], report: dict[str, Any]) -> dict[str, Any]:
        code = boot.wait()
        detail = report.get("error") or f"`ray start` {describe_exit(code)}."
        if "cause" not in report and (failed := logs.failed_agent(self._folder)):
            detail = f"Its {failed[0]} died. {failed[1]}".strip()
        return {"cause": report.get("cause", "launch failed"), "detail": detail, "exit_code": code}

    def _find_death(self) -> dict[str, Any] | None:
        dead = [(name, pid) for name, pid in self._vital.items() if not processes.is_running(pid)]
        self._exit_codes = processes.reap() | {
            pid: code for pid, code in self._exit_codes.items() if pid in self._vital.values()
        }
        if not dead:
            return None
        name, pid = dead[0]
        code = self._exit_codes.get(pid, processes.unreaped_exit_code(pid))
        if name == "raylet" and (failure := self._agents_failure()):
            return failure
        if not code and not self._spec.is_head:
            return {"cause": None}
        killed = code == -signal.SIGKILL
        advice = self._spec.memory_advice
        starved = killed and processes.out_of_memory_kills() > self._memory_kills
        return {
            "cause": "out of memory" if starved else "crashed",
            "detail": f"Its {name} {describe_exit(code)}.{f' {advice}' if starved else ''}",
            "exit_code": code,
        }

    def _agents_failure(self) -> dict[str, Any] | None:
        if not (failed := logs.failed_agent(self._folder)):
            return None
        agent, error = failed
        at_start = error and time.monotonic() - self._began < _SECONDS_TO_BOOT
        return {
            "cause": "launch failed" if at_start else "crashed",
            "detail": f"Its {agent} died, and took the raylet with it. {error}".strip(),
        }

    def _let_raylet_say_goodbye(self) -> None:
        """It then tells the GCS, which would otherwise take many seconds to notice."""
        if self._spec.is_head or "raylet" not in self._vital:
            return
        raylet, deadline = self._vital["raylet"], time.monotonic() + _SECONDS_FOR_GOODBYE
        if raylet not in self._exit_codes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(raylet, signal.SIGTERM)
        while processes.is_running(raylet) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _executor_is_gone(self) -> bool:
        return bool(pid := self._spec.executor_pid) and not processes.is_running(pid or 0)

    def _why_owner_went(self) -> dict[str, Any]:
        if self._executor_is_gone():
            return {"cause": "executor lost", "detail": "Its Spark executor died."}
        if self._spec.outlives_task:
            return {"cause": "crashed", "detail": "Its keeper process died."}
        return {"cause": "task killed", "detail": "The Python worker of its Spark task died."}

    def _speak_for_owner(self, text: str) -> None:
        """Ray has ended it without a word."""
        if self._spec.owner_stderr is not None:
            with contextlib.suppress(OSError):
                os.write(self._spec.owner_stderr, f"ray-on-spark: {text}\n".encode())

    def _tell_owner(self, **report: Any) -> None:
        with contextlib.suppress(OSError), open(1, "wb", closefd=False) as pipe:
            pipe.write(json.dumps(report).encode() + b"\n")
