"""Runs Ray's autoscaler as a child of the head proxy, and restarts it when it dies.

As of Ray 2.61, an autoscaler that `ray start` has launched stays dead, and scaling silently stops.
"""

from __future__ import annotations

import sys
import time

from ..environment import python_path
from ..folder import NodeFolder
from ..logs import fatal_error
from ..processes import describe_exit
from ..ray_compat.preforked_services import PreforkedServices
from ..ray_compat.started_node import StartedNode
from ..spec import HEAD_ID_VARIABLE, NodeSpec

_LONGEST_RESTART_DELAY = 30
_CRASHES_TO_COUNT_AS_BROKEN = 3


class AutoscalerProcess:
    def __init__(self, spec: NodeSpec, node: StartedNode, preforked: PreforkedServices) -> None:
        self.deaths: list[tuple[str, str]] = []  # how each process ended, and its error if any
        self._spec = spec
        self._node = node
        self._preforked = preforked
        self._started_at = float("inf")  # while none runs
        self._folder = NodeFolder(spec.folder)
        self._crashes = 0  # in a row, each soon after its start
        self._error = ""

    def problem(self) -> str | None:
        """The last error, if the autoscaler keeps crashing."""
        is_broken = self._crashes >= _CRASHES_TO_COUNT_AS_BROKEN and not self._has_run_long()
        return self._error if is_broken else None

    def _has_run_long(self) -> bool:
        return time.monotonic() - self._started_at > _LONGEST_RESTART_DELAY

    def keep_running(self, env: dict[str, str]) -> None:
        """Never returns. It starts the autoscaler once the driver has written its config."""
        while not self._folder.autoscaler_config.exists():
            time.sleep(0.02)
        # Ray's log monitor skips this folder. It would show the user the same warnings every tick.
        logs = self._folder.ray_logs / "autoscaler"
        script = self._node.autoscaler_script(
            self._spec.autoscaler, self._folder.autoscaler_config, logs
        )
        # With -m, files in the user's working folder could shadow the modules that Ray imports.
        entry = "from ray_on_spark.autoscaler.monitor import main; main()"
        command = [sys.executable, "-u", "-c", f"import sys; del sys.path[0]; {entry}", *script]
        env[HEAD_ID_VARIABLE] = self._node.ray_node_id
        env["PYTHONPATH"] = python_path(self._spec.launcher_path, env.get("PYTHONPATH", ""))
        delay = 0.0
        while True:
            logs.mkdir(parents=True, exist_ok=True)
            with (logs / "monitor.err").open("ab") as output:
                autoscaler = self._preforked.start(
                    "autoscaler", command, env=env, stdout=output, stderr=output
                )
            self._started_at = time.monotonic()
            code = autoscaler.wait()
            if self._has_run_long():
                delay = self._crashes = 0
            self._started_at = float("inf")
            error = fatal_error([logs / "monitor.err"]) if code > 0 else ""
            self._error = f"It {describe_exit(code)}. {error}".strip()
            self._crashes = self._crashes + 1 if code >= 0 else 0
            self.deaths.append((describe_exit(code), error))
            time.sleep(delay)
            delay = min(_LONGEST_RESTART_DELAY, 2 * delay + 1)
