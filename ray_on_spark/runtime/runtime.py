"""Puts a cluster's parts together on one clean-up stack, for a failed start and a close alike."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import json
import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ray_on_spark_server.app import create_app
from ray_on_spark_server.jobs import Job
from ray_on_spark_server.launcher import Launcher
from ray_on_spark_server.nodes import GroupLimits, Node
from ray_on_spark_server.registry import Registry
from ray_on_spark_server.serving import BackgroundServer
from ray_on_spark_server.wakeup import wake_task

from ..autoscaler import ray_config
from ..autoscaler.controller import Controller
from ..autoscaler.lending import Lender
from ..autoscaler.narrator import Narrator
from ..autoscaler.scaler import HeadUnavailable, Scaler
from ..config import ClusterConfig
from ..control.load import Load
from ..errors import ClusterClosedError, ConfigError
from ..node.ray_internals import forget_autoscaler_version
from ..node.spec import join_address
from ..platforms import detect_platform
from ..records import Record
from ..reporting.events import Event, EventLog, append
from ..reporting.status import ClusterStatus
from ..sizing.plan import ClusterPlan, GroupPlan
from . import auth, host_process, ray_connection
from .application import Application
from .failures import failure_named_in, has_failed
from .head import Head
from .remote_control import RemoteControl
from .specs import Specs
from .watcher import Watcher

DID_NOT_START = "It did not start."
_ASKED_FOR = "It was closed."
_USUAL_METRICS_PORTS = (44217, 44227)  # of Ray's autoscaler and dashboard
_SECONDS_FOR_LOGS = 5.0
_SECONDS_TO_END_WORK = 5.0

_log = logging.getLogger("ray_on_spark")


class Runtime:
    """Creating one starts nothing. After `start`, raising or not, call `close`."""

    def __init__(
        self,
        session: Any,
        config: ClusterConfig,
        is_global: bool,
        reword: Callable[[str], str] = str,
    ) -> None:
        """`reword` puts advice in the terms of the function that the user called."""
        self.reword = reword
        self.config = config
        self.is_global = is_global
        self.application = Application(session, config)
        self.spark = self.application.session
        self.platform = detect_platform(self.spark, is_global)
        self.cluster_id = secrets.token_hex(4)
        self.name = config.name or f"ray-{self.cluster_id}"
        self.secret = secrets.token_urlsafe(32)
        self.autoscaler = ray_config.choose_autoscaler(
            config.autoscaler, self.application.ray_release
        )
        self.closed = threading.Event()
        self.why_closed: str | None = None
        self.failed = False
        self.dashboard_link: str | None = None
        self._idle_limit = self.platform.idle_limit()
        self._cleanup = contextlib.ExitStack()
        self._until_acknowledged = contextlib.ExitStack()
        self._has_adapted_ray = False
        self._closing = threading.RLock()
        self._pid = os.getpid()
        _check_log_paths(config)

    def start(self, plan: ClusterPlan, deadline: float) -> None:
        """Returns when the head is up. The minimum workers are then on their way."""
        self.plan = plan
        atexit.register(self.close)
        self._cleanup.callback(atexit.unregister, self.close)
        if self.is_global:
            self._cleanup.enter_context(host_process.global_lock())
        token, token_variables = auth.ray_token(self.application.ray_release)
        specs = Specs(
            self.cluster_id,
            self.name,
            self.config,
            plan,
            self.application,
            self.platform,
            token,
            self.secret,
        )
        self._start_head(specs)
        self._start_job_server(specs)
        self._ask_for_minimum_workers()
        self._publish(plan.groups)
        self.head.wait_until_ready(deadline)
        give = self.application.jobs.give_to_users_tasks
        give(auth.for_spark_tasks(token, self.application.ray_release))
        self._cleanup.callback(give, {})
        self._hand_over(token_variables)

    def close(self, why: str = _ASKED_FOR, failed: bool = False) -> None:
        if os.getpid() != self._pid:
            return  # a forked child has a copy of this object, but does not own the cluster
        with self._closing:
            if self.why_closed is None:
                self.why_closed, self.failed = why, failed
            try:
                self._cleanup.close()
            finally:
                if why == _ASKED_FOR:
                    self._until_acknowledged.close()
                self.closed.set()

    def on_close(self, action: Callable[[], object]) -> None:
        """It runs before anything of the cluster goes."""
        self._cleanup.callback(action)

    def on_acknowledged(self, action: Callable[[], object]) -> None:
        """It runs when the owner calls `close`, which may be long after the cluster has gone."""
        self._until_acknowledged.callback(action)

    def require_open(self) -> None:
        if self.why_closed is not None:
            raise self._closed_error()

    def status(self) -> ClusterStatus:
        if self.why_closed is None:
            spark, load = self.application.jobs.load(), self.head.load()
            status = self.controller.status(self.head.as_node(), spark, load)
            return dataclasses.replace(status, dashboard_link=self.dashboard_link)
        return dataclasses.replace(
            self.controller.status(None, None, Load()),
            state="failed" if self.failed else "closed",
            failure=self.why_closed if self.failed else None,
        )

    def adapt(
        self, group: str | None, minimum: int | None, maximum: int | None, force: bool
    ) -> None:
        self.require_open()
        name, new = self.scaler.set_bounds(group, minimum, maximum, force)
        low, high = new.min_workers, new.max_workers
        message = f"Group {name!r} may now have {low} to {high} workers."
        self.events.record("bounds", message, group=name, minimum=low, maximum=high)

    def all_events(self) -> list[Event]:
        self.narrator.tell_changes()
        return self.events.all()

    def logs(self) -> dict[str, str]:
        registry = self.registry
        registry.ask_for_logs()
        registry.wait_for(
            lambda: not any(node.wants_logs for node in registry.nodes()), _SECONDS_FOR_LOGS
        )
        tails = {node.node_id: node.ending.log_tail for node in registry.history() if node.ending}
        tails |= {node.node_id: node.log_tail for node in registry.nodes()}
        return {name: text for name, text in (self.head.logs() | tails).items() if text}

    def wait_for_services(self) -> dict[str, str]:
        """The errors of the dashboard and client server, once both have had their start."""
        self.require_open()
        while (errors := self.head.start_services(within=0)) is None:
            self.closed.wait(0.1)
            self.require_open()
        return errors

    def _start_head(self, specs: Specs) -> None:
        self.head = head = Head(specs.head(self.autoscaler))
        self._cleanup.callback(self._close_head)
        reserve = head.process.ports.reserve
        autoscaler, dashboard = _USUAL_METRICS_PORTS if self.is_global else (reserve(), reserve())
        variables = ray_config.autoscaler_environment(self.autoscaler, autoscaler)
        variables["DASHBOARD_METRIC_PORT"] = os.environ.get("DASHBOARD_METRIC_PORT") or str(
            dashboard
        )
        self.metrics_port = int(variables["AUTOSCALER_METRIC_PORT"])
        head.start(self.application.jobs.python_paths(), variables)

    def _close_head(self) -> None:
        self.head.process.close()
        if problem := (self.head.process.ended or {}).get("log_problem"):
            _log.warning("The Ray head: %s", problem)

    def _start_job_server(self, specs: Specs) -> None:
        config, plan, head, jobs = self.config, self.plan, self.head, self.application.jobs
        users_log = Path(config.event_log) if config.event_log else None
        self.events = EventLog(self.name, [head.folder.events], users_log, self.reword)
        self.narrator = Narrator(self.events, plan)
        limits = {
            name: GroupLimits(group.max_workers, group.slots, group.tasks)
            for name, group in plan.groups.items()
        }
        self.registry = Registry(
            self.cluster_id, limits, wake_task=wake_task, on_change=self.narrator.note
        )
        self.scaler = Scaler(plan, self.registry, head, self._publish)
        self.controller = Controller(
            self.name,
            self.autoscaler,
            config,
            plan,
            jobs,
            head,
            self.registry,
            self.scaler,
            Lender(config.lend_to_spark, self.registry, self.scaler, self.events),
            self.narrator,
            self.reword,
        )
        self._cleanup.callback(self._tell_closing)

        def job_for(node: Node) -> Job:
            return specs.worker_job(node, server.port, head.spec.gcs_port)

        # The server outlives the launcher, whose nodes report to it as they leave.
        serving = self._cleanup.enter_context(contextlib.ExitStack())
        self.launcher = Launcher(self.registry, jobs, job_for, self.scaler.explain)
        self._cleanup.callback(self.launcher.close)
        page_key = secrets.token_urlsafe(16)
        app = create_app(self.launcher, RemoteControl(self), self.secret, page_key)
        server = BackgroundServer(app, self.application.bind_host)
        serving.callback(server.close)
        self.job_server_url = f"http://{join_address(self.application.head_host, server.port)}"
        page = self.platform.link_to(server.port) or f"{self.job_server_url}/"
        self.status_page_link = f"{page}?key={page_key}"
        head.folder.write(head.folder.secret, self.secret)

    def _ask_for_minimum_workers(self) -> None:
        """Before the autoscaler's first tick, so that it adopts them and adds none."""
        self.controller.limit_slots(self.application.jobs.load())
        for name, group in self.plan.groups.items():
            if group.min_workers:
                self.launcher.create(name, group.min_workers, f"minimum of {name}")

    def _publish(self, groups: Mapping[str, GroupPlan]) -> None:
        folder = self.head.folder
        provider = {"job_server_url": self.job_server_url, "secret_file": str(folder.secret)}
        config = ray_config.autoscaler_config(
            self.name, self.plan, groups, self.autoscaler, self.config.upscaling_speed, provider
        )
        folder.write(folder.autoscaler_config, json.dumps(config))

    def _hand_over(self, variables: dict[str, str]) -> None:
        head, enter = self.head, self._cleanup.enter_context
        enter(host_process.environment({**variables, "RAY_ADDRESS": head.address}))
        forget_autoscaler_version()
        self._cleanup.callback(forget_autoscaler_version)
        if self.is_global:
            enter(host_process.advertised(head.address))
        enter(host_process.before_spark_stops(self.spark, lambda: self.close("Spark has stopped.")))
        self._cleanup.callback(self._leave_ray)
        self.watcher = Watcher(
            head,
            self.controller,
            self.events,
            self.platform,
            self._idle_limit,
            self.close,
            self._adapt_ray,
        )
        self._cleanup.callback(self.watcher.close)
        if dashboard_host := head.spec.dashboard_host:
            port = head.spec.ports["dashboard_port"]
            shown = (
                self.application.head_host
                if dashboard_host in ("0.0.0.0", "::")
                else dashboard_host
            )
            direct = f"http://{join_address(shown, port)}"
            self.dashboard_link = self.platform.on_dashboard(port) or direct
        Record(
            name=self.name,
            cluster_id=self.cluster_id,
            address=head.address,
            job_server_url=self.job_server_url,
            dashboard_link=self.dashboard_link,
            status_page_link=self.status_page_link,
        ).write(head.folder)
        self._cleanup.callback(head.folder.erase, head.folder.record)

    def disconnect_ray(self) -> None:
        ray_connection.disconnect(self.head.address, self.head.client_port)

    def _adapt_ray(self) -> None:
        """As soon as the user has imported it. Explanations outlast a failed cluster."""
        if not self._has_adapted_ray and ray_connection.is_imported():
            self._has_adapted_ray = True
            self._cleanup.enter_context(ray_connection.safe_shutdown())
            ray_connection.explain_raylet_death(self.head.address, self.head.cause_of_death)
            ray_connection.explain_node_death(functools.partial(failure_named_in, self.registry))

    def _leave_ray(self) -> None:
        self.head.process.wait(0)
        if self.head.process.ended and not self.failed:  # too late for the watcher to see
            self.why_closed, self.failed = self.head.obituary(), True
        if not (
            self.failed or any(map(has_failed, self.registry.nodes() + self.registry.history()))
        ):
            ray_connection.stop_explaining()
        address, unasked = self.head.address, self.why_closed not in (_ASKED_FOR, DID_NOT_START)
        if unasked:  # at once, since Ray may yet end this process
            self.events.record("closing", f"Ray cluster {self.name} is closing. {self.why_closed}")
            self.on_acknowledged(ray_connection.stop_refusing)
        if self.failed:
            self.launcher.stop_all()  # disconnecting from a dead head takes Ray a while
            ray_connection.refuse_to_replace(address, self._closed_error)
        with contextlib.ExitStack() as meanwhile:
            try:
                if ray_connection.is_driver_of(address):
                    ray_connection.interrupt_calls(self._closed_error, in_every_thread=unasked)
                    if not self.failed and self._has_work():
                        meanwhile.enter_context(ray_connection.hushed())
                        self._end_work()
            finally:
                self.disconnect_ray()

    def _end_work(self) -> None:
        """Disconnecting would end it too, but Ray exits a driver that hears of that halfway."""
        self.launcher.stop_all(at_once=False)
        self.registry.wait_for(self.registry.is_empty, _SECONDS_TO_END_WORK)

    def _closed_error(self) -> ClusterClosedError:
        return ClusterClosedError(f"Ray cluster {self.name} is not running. {self.why_closed}")

    def _has_work(self) -> bool:
        try:
            return self.head.load().is_in_use()
        except HeadUnavailable:
            return False

    def _tell_closing(self) -> None:
        self.narrator.tell_changes()
        kind = "cluster_failed" if self.failed else "closed"
        self.events.record(kind, f"Ray cluster {self.name} has ended. {self.why_closed}")


def _check_log_paths(config: ClusterConfig) -> None:
    def probe_folder(path: Path) -> None:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()

    def probe_file(path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        append(path, "")

    probes: dict[str, Callable[[Path], None]] = {
        "collect_log_to_path": probe_folder,
        "stable_dir": probe_folder,
        "event_log": probe_file,
    }
    for setting, probe in probes.items():
        if path := getattr(config, setting):
            try:
                probe(Path(path))
            except OSError as error:
                raise ConfigError(
                    f"{setting}: cannot write to {path} ({error.strerror}). Choose another path."
                ) from None
