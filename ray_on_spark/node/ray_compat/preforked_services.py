"""Runs Ray's Python services in copies of the boot process, so that a node imports Ray once.

Each copy is made right after the imports that its service begins with, and later gets the very
command that Ray would have run. Ray's Python workers are not forked: a runtime environment must be
able to change their interpreter and what they import.

Ray's two agents check that the raylet is their parent. So the copy that will become the raylet
forks them before it replaces itself.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.metadata
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import prefork_client
from ..prefork import Preforked, Preparation, prefork_listener
from ..spec import NodeSpec
from .features import OptionalFeature
from .import_hook import after_import
from .interfaces import Behaviour, Either, Name
from .lazy_dashboard import LazyDashboard
from .patching import replaced
from .started_node import AGENT_OPTIONS

_TITLE = Either(Name("setproctitle:setproctitle"), Name("ray._raylet:setproctitle"))
PREFORKED_SERVICES = OptionalFeature(
    "services that share one import of Ray",
    Behaviour("forking after `import ray`"),
    Name("ray._private.services:ConsolePopen"),
    Name("ray._private.node:Node.start_raylet"),
    Name("ray._private.node:Node.start_log_monitor"),
    _TITLE,
)
# What `ps` shows. These are the words by which Ray's own tools know each service.
_TITLES = {
    "log monitor": "ray/_private/log_monitor.py",
    "autoscaler": "ray_on_spark.autoscaler.monitor",
    "client server": "ray.util.client.server --mode=proxy",
    "dashboard": "ray/dashboard/dashboard.py",
    "dashboard agent": "ray/dashboard/agent.py",
    "runtime env agent": "ray/_private/runtime_env/agent/main.py",
}
_KILLS_UNKNOWN_CHILDREN = "kill_child_processes_on_worker_exit_with_raylet_subreaper"
_OLDEST_SHARED_AIOHTTP = (3, 8)  # the runtime-env agent passes `loop` to `run_app`
_REPORTER = "ray.dashboard.modules.reporter.reporter_agent"

_hooks = contextlib.ExitStack()  # they stay for as long as the service runs


class PreforkedServices:
    """The copies that wait for one node's services. Without one, a service starts as usual.

    Like `Preforked`, the constructor returns only in this process.
    """

    def __init__(self, spec: NodeSpec, options: dict[str, Any]) -> None:
        """`options` are those of `ray start`."""
        self.lazy_dashboard: LazyDashboard | None = None
        self._folder = Path(spec.folder)
        self._waiting: dict[str, Preforked] = {}
        if sys.platform != "linux":
            return
        with _importing():
            is_available = PREFORKED_SERVICES.is_available()
        if not is_available or threading.active_count() > 1:
            return
        if spec.is_head:  # these come first, since the client server must set gRPC up itself
            for name in ("log monitor", "autoscaler", "client server"):
                self._waiting[name] = Preforked(_titled(name))
        with _importing():
            _import_what_agents_need()
        self._waiting["raylet"] = Preforked(self._prepare_raylet)
        if spec.is_head:  # last, so that no other copy has its port
            self.lazy_dashboard = LazyDashboard.listening(spec, options)
            self._waiting["dashboard"] = Preforked(self._prepare_dashboard)

    def start(self, name: str, command: list[str], **options: Any) -> Any:
        """Like `Popen`. A service that is started again gets a new interpreter."""
        if (copy := self._waiting.pop(name, None)) is None:
            return subprocess.Popen(command, **options)
        return copy.start(command, **options)

    @contextlib.contextmanager
    def starting(
        self, name: str, change: Callable[[list[str]], list[str]] = list
    ) -> Iterator[None]:
        """The process that Ray starts inside this block is that service."""
        if name not in self._waiting:
            yield
            return
        from ray._private import services

        def start(command: list[str], **options: Any) -> Any:
            return self.start(name, change(_without_setup_script(command)), **options)

        try:
            with replaced(services, "ConsolePopen", start):
                yield
        finally:
            self.dismiss(name)

    def dismiss(self, name: str) -> None:
        """Ends the copy for a service that will not use it."""
        if name == "dashboard" and self.lazy_dashboard:
            self.lazy_dashboard.close()
            self.lazy_dashboard = None
        if copy := self._waiting.pop(name, None):
            copy.dismiss()
            copy.wait()

    def extend(self, base: Any) -> Any:
        """Takes Ray's node class, and returns a subclass that uses the copies."""
        preforked = self

        class Node(base):
            def start_log_monitor(self, *args: Any, **kwargs: Any) -> Any:
                with preforked.starting("log monitor"):
                    return super().start_log_monitor(*args, **kwargs)

            def start_raylet(self, *args: Any, **kwargs: Any) -> Any:
                is_safe = not _kills_unknown_children(getattr(self, "_config", {}))
                with preforked.starting("raylet", preforked._with_clients if is_safe else list):
                    return super().start_raylet(*args, **kwargs)

        return Node if self._waiting else base

    def _with_clients(self, command: list[str]) -> list[str]:
        changed = []
        for word in command:
            option, _, line = word.partition("=")
            if option in AGENT_OPTIONS and line:
                path = str(self._socket(option))
                client = [sys.executable, "-S", prefork_client.__file__, path]
                word = f"{option}={subprocess.list2cmdline(client)} {line}"
            changed.append(word)
        return changed

    def _socket(self, option: str) -> Path:
        return self._folder / option.removeprefix("--").removesuffix("_command")

    def _prepare_raylet(self, wait_for_command: Callable[[], None]) -> None:
        of_runtime_envs, of_dashboard = AGENT_OPTIONS
        other = prefork_listener(self._socket(of_runtime_envs), _titled("runtime env agent"))

        def prepare_dashboard_agent(wait: Callable[[], None]) -> None:
            _titled("dashboard agent")(wait)
            _hooks.enter_context(after_import(_REPORTER, lambda it: _report_on(it, other)))

        prefork_listener(self._socket(of_dashboard), prepare_dashboard_agent)
        _set_title("ray-on-spark: preforked raylet")
        wait_for_command()

    def _prepare_dashboard(self, wait_for_command: Callable[[], None]) -> None:
        _titled("dashboard")(wait_for_command)
        if self.lazy_dashboard:
            _hooks.enter_context(self.lazy_dashboard.taking_over())


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """The garbage collector writes to what it visits, so each copy would get its own pages."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_what_agents_need() -> None:
    """`ray start` imports these too. The runtime-env agent then uses this aiohttp, not its own."""
    with contextlib.suppress(Exception):  # Ray imports them again, and says what is wrong
        version = re.findall(r"\d+", importlib.metadata.version("aiohttp"))
        if tuple(map(int, version)) >= _OLDEST_SHARED_AIOHTTP:
            importlib.import_module("ray.dashboard.optional_deps")


def _titled(name: str) -> Preparation:
    def prepare(wait_for_command: Callable[[], None]) -> None:
        _set_title(f"ray-on-spark: preforked {name}")
        wait_for_command()
        _set_title(_TITLES[name])

    return prepare


def _set_title(title: str) -> None:
    in_ray, separate = _TITLE.newer, _TITLE.older
    assert isinstance(in_ray, Name) and isinstance(separate, Name)
    (separate if in_ray.fault() else in_ray).find()(title)


def _without_setup_script(command: list[str]) -> list[str]:
    """Ray starts its client server through the script that applies a runtime environment.

    There is none to apply, and the script would end by starting a new interpreter.
    """
    has_runtime_env = any(it.startswith("--serialized-runtime-env-context") for it in command)
    if has_runtime_env or not command[1].endswith("/setup_worker.py"):
        return command
    return [command[0], *(it for it in command[2:] if not it.startswith("--language="))]


def _kills_unknown_children(system_config: dict[str, Any]) -> bool:
    """With this setting, the raylet would kill agents that it has not started itself."""
    variable = os.environ.get(f"RAY_{_KILLS_UNKNOWN_CHILDREN}", "")
    return bool(system_config.get(_KILLS_UNKNOWN_CHILDREN) or variable.lower() in ("1", "true"))


def _report_on(reporter: Any, runtime_env_agent: int) -> None:
    """Later releases have metrics of the agents, and the raylet knows only their clients' pids."""
    usual = getattr(reporter.ReporterAgent, "_async_get_agent_pids_from_raylet", None)

    async def agent_pids(_self: Any) -> list[int]:
        return [os.getpid(), runtime_env_agent]

    if usual:
        reporter.ReporterAgent._async_get_agent_pids_from_raylet = agent_pids
