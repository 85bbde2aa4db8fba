"""Installs `HttpGuard` on each of Ray's HTTP servers that the installed release leaves open.

Before Ray 2.52, that is all of them. From 2.52 Ray protects its dashboard, but the dashboard agent,
the runtime-env agent and the metrics ports stay open until 2.61. From 2.61 nothing here is needed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import wsgiref.simple_server
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..spec import READ_KEY
from .features import require
from .http_guard import CHALLENGE, REFUSAL, HttpGuard
from .import_hook import after_import
from .installation import UnsupportedRay, release
from .interfaces import Name
from .started_node import AGENT_OPTIONS

TOKENS_SINCE = (2, 52)
GUARDS_EVERY_PORT_SINCE = (2, 61)

_SPAWN = Name("ray._private.services:start_ray_process", parameters=("command",))
_SCRIPT = str(Path(__file__).with_name("guarded_service.py"))
_AGENTS_PATHS = ("/api/job_agent/", "/get_runtime_envs_info")

_hooks = contextlib.ExitStack()  # they stay for as long as the service runs


def start_services_guarded() -> None:
    """Makes this process start the dashboard and Ray's agents through `guarded_service.py`."""
    if READ_KEY not in os.environ:
        return
    require([_SPAWN])
    from ray._private import services

    spawn = services.start_ray_process

    @functools.wraps(spawn)
    def spawn_guarded(command: list[str], *args: Any, **kwargs: Any) -> Any:
        return spawn(_guarded(command), *args, **kwargs)

    services.start_ray_process = spawn_guarded


def _guarded(command: list[str]) -> list[str]:
    if Path(command[0]).name == "raylet":
        return _with_guarded_agents(command)
    for place, word in enumerate(command):
        if word.endswith("/dashboard/dashboard.py"):
            return [*command[:place], _SCRIPT, *command[place:]]
    return command


def _with_guarded_agents(command: list[str]) -> list[str]:
    through = f" -u {subprocess.list2cmdline([_SCRIPT])} "
    changed = [
        it.replace(" -u ", through, 1) if it.startswith(AGENT_OPTIONS) else it for it in command
    ]
    if sum(through in it for it in changed) != len(AGENT_OPTIONS):
        raise UnsupportedRay("the commands of the raylet's agents have another form")
    return changed


def guard_service(guard: HttpGuard, is_dashboard: bool) -> None:
    """Installs the guards in a service's process, before Ray's script runs.

    It does not import aiohttp, because the runtime-env agent may bring its own copy.
    """
    guard_metrics(guard)
    if not is_dashboard or release() < TOKENS_SINCE:
        _after_import("aiohttp.web_app", _guard_applications, guard)
    if is_dashboard:
        call_agents_with_key(guard)
    if is_dashboard and release() < TOKENS_SINCE:
        _after_import("ray.dashboard.http_server_head", _announce_with_key, guard)


def guard_metrics(guard: HttpGuard) -> None:
    """Guards the metrics port, which Prometheus' client serves with `wsgiref`."""
    handler: Any = wsgiref.simple_server.WSGIRequestHandler
    parse = handler.parse_request

    def parse_and_admit(self: Any) -> bool:
        if not parse(self):
            return False
        ends = self.client_address, self.connection.getsockname()
        if guard.admits(self.command, self.path, self.headers, ends, has_key=False):
            return True
        self.send_error(401, explain=REFUSAL)
        return False

    handler.parse_request = parse_and_admit


def call_agents_with_key(guard: HttpGuard) -> None:
    """Authenticates the dashboard's calls to Ray's agents, but not to Grafana or Prometheus."""
    _after_import("aiohttp.client", _authorize_calls, guard)


def _after_import(name: str, patch: Any, guard: HttpGuard) -> None:
    _hooks.enter_context(after_import(name, functools.partial(patch, guard)))


def _guard_applications(guard: HttpGuard, module: Any) -> None:
    """A middleware would not do: it runs after routing, too late to strip the read key."""
    handle = module.Application._handle

    async def admit_and_handle(self: Any, request: Any) -> Any:
        from aiohttp import web

        url = request.rel_url
        rest = guard.without_key(url.raw_path)
        if rest == "":  # the page's links are relative, so its own must end in a slash
            return web.Response(status=307, headers={"Location": f"{guard.read_key}/"})
        if rest:
            query = url.raw_query_string
            request = request.clone(rel_url=type(url)(f"{rest}?{query}".rstrip("?"), encoded=True))
        transport = request.transport
        ends = [transport and transport.get_extra_info(it) for it in ("peername", "sockname")]
        if guard.admits(
            request.method, request.rel_url.raw_path_qs, request.headers, ends, has_key=bool(rest)
        ):
            return await handle(self, request)
        return web.Response(status=401, text=REFUSAL, headers=CHALLENGE)

    module.Application._handle = admit_and_handle


def _authorize_calls(guard: HttpGuard, module: Any) -> None:
    request = module.ClientSession._request

    def request_with_key(self: Any, method: str, url: Any, **options: Any) -> Any:
        headers, path = dict(options.get("headers") or {}), urlsplit(str(url)).path
        if path.startswith(_AGENTS_PATHS) and "authorization" not in map(str.lower, headers):
            # Ray 2.52 leaves its token out of some calls for which its own agents require it.
            secret = (
                guard.token if release() >= TOKENS_SINCE else guard.weakest_secret_for(method, path)
            )
            options["headers"] = headers | {"Authorization": f"Bearer {secret}"}
        return request(self, method, url, **options)

    module.ClientSession._request = request_with_key


def _announce_with_key(guard: HttpGuard, module: Any) -> None:
    """Adds the read key to the dashboard's address.

    Ray stores that address in the GCS, where `ray.init()` and the state API find it.
    """
    address = module.HttpServerDashboardHead.get_address

    def address_with_key(self: Any) -> tuple[str, str]:
        host, port = address(self)
        return host, f"{port}{dashboard_path(guard.read_key)}"

    module.HttpServerDashboardHead.get_address = address_with_key


def dashboard_path(read_key: str | None) -> str:
    """What follows the port in the dashboard's link."""
    return f"/{read_key}" if read_key and release() < TOKENS_SINCE else ""
