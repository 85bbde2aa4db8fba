"""Starts a cluster and waits for its minimum workers. A start that fails is rolled back."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from .. import __version__
from ..config.model import ClusterConfig
from ..config.units import counted
from ..console.progress import Progress
from ..control.state import Phase
from ..errors import with_short_tracebacks
from ..node.folder import NodeFolder
from ..node.head.services import DASHBOARD
from ..node.ray_compat.http_servers import dashboard_path
from ..node.spec import join_address
from ..sizing import memory_environment
from . import active, global_cluster, patches, ray_compat, ray_data_calls
from .assembly import Parts, assemble
from .auth import ray_token, variables
from .auth.client_address import ClientAddress
from .auth.security import Security
from .capacity import Capacity
from .cluster_spec import ClusterSpec, Mode, make_cluster_spec
from .lifetime import Lifetime
from .log_store import collecting_logs
from .operations import Operations
from .ray_session import DriverConnection
from .records import Record
from .runtime import Addresses, Runtime
from .shared_storage import StorageCheck
from .waiting import Waiter

# On a host with no core to spare, the dashboard and client server begin this long after the start.
_LONGEST_DELAY_OF_SERVICES = 8.0


@with_short_tracebacks
def start(
    session: Any, config: ClusterConfig, mode: Mode, handle_for: Callable[[Runtime], Any]
) -> active.Launched:
    """`handle_for` makes the `RayCluster` that the user and the platform get."""
    with active.start_lock, contextlib.ExitStack() as rollback:
        active.prepare_for_start()
        began = time.monotonic()
        with Progress(config.progress) as progress:
            spec = make_cluster_spec(session, config, mode, progress)
            name = spec.settings.name
            progress.update(f"Starting Ray cluster {name}")
            lifetime = Lifetime(name)
            rollback.callback(patches.closed_cluster.stop_refusing)  # the user gets the exception
            rollback.push(lifetime.give_up_start)
            deadline = began + config.startup_timeout
            parts, address = _start_head(spec, lifetime, deadline)
            operations = parts.operations
            waiter = Waiter(name, config, spec.settings.plan, operations)
            runtime = _make_runtime(spec, parts, address, waiter)
            operations.observer.enter_phase(Phase.AWAITING_WORKERS)
            operations.threads.loop.wake()
            operations.threads.reporter.wake()
            running = waiter.wait_for_minimum(began, mode.settle_for_fewer, progress)
            operations.head.start_services(within=_LONGEST_DELAY_OF_SERVICES)
            operations.observer.enter_phase(Phase.RUNNING)
            link = runtime.addresses.dashboard
            if config.head_node_options.get("dashboard_port") and link:
                # A user who chose the port will call it without reading `dashboard_link` first.
                runtime.wait_for_service(DASHBOARD)
        progress.say(
            f"Ray cluster {name} is up with {counted(running, 'worker')} after "
            f"{time.monotonic() - began:.1f} s.{f' Dashboard: {link}' if link else ''}"
        )
        if steps := _how_others_connect(name, spec.security, operations.head.folder, bool(link)):
            progress.say(steps)
        launched = active.Launched(runtime, handle_for(runtime))
        active.activate(launched)
        spec.platform.on_started(launched.cluster)
        rollback.pop_all()
    return launched


def _start_head(spec: ClusterSpec, lifetime: Lifetime, deadline: float) -> tuple[Parts, str]:
    """Returns the parts and the head's address, once this process and Spark's tasks can connect."""
    application, security = spec.application, spec.security
    if spec.mode.is_global:
        lifetime.enter(global_cluster.global_lock())
    lifetime.enter(patches.spark.interrupt_one_jvm_call(application.session))
    application.jobs.set_temporary_conf(spec.settings.plan.spark_settings)
    lifetime.on_close(lambda: application.jobs.set_temporary_conf({}))
    lifetime.enter(application.jobs.sharing())
    after_the_head = lifetime.enter(contextlib.ExitStack())
    parts = assemble(spec, lifetime)
    if location := spec.config.collect_log_to_path:
        head, events = parts.operations.head, parts.operations.events
        copies = parts.operations.registry.log_copies
        copies.on_problem = functools.partial(events.report_unwritable, location)
        events.share_store(location, lambda: copies.is_store_down)
        after_the_head.enter_context(collecting_logs(head, spec.settings.name, copies))
    folder = parts.operations.head.folder
    address = parts.operations.head.wait_until_ready(deadline)
    parts.operations.threads.ray_reader.wake()
    memory_variables = memory_environment.for_sparks_python(spec.settings.plan.executors_container)
    application.jobs.set_task_environment(security.for_spark_tasks() | memory_variables)
    lifetime.on_close(lambda: application.jobs.set_task_environment({}))
    variables.save(folder, security.for_callers(folder) | {"RAY_ADDRESS": address})
    lifetime.enter(variables.applied(security.for_this_process(folder)))
    lifetime.enter(variables.environment({"RAY_ADDRESS": address}))
    ray_compat.forget_autoscaler_version()
    lifetime.on_close(ray_compat.forget_autoscaler_version)
    if spec.mode.is_global:
        lifetime.enter(global_cluster.advertised(address))
    return parts, address


def _apply_patches(spec: ClusterSpec, operations: Operations, address: str) -> None:
    """Each lasts until the cluster closes. docs/patches.md says what they are for."""
    lifetime, head = operations.lifetime, operations.head.view().node
    assert head and head.ray_node_id
    capacity = Capacity(address, operations, spec.config.startup_timeout)
    close = functools.partial(lifetime.close, "Spark has stopped.")
    enter = lifetime.enter
    enter(patches.spark.close_before_stop(spec.application.session, close))
    enter(patches.warning_of_missing_features())
    enter(patches.ray_core.attach_to_head(address, head.ray_node_id))
    enter(patches.ray_core.shut_down_safely())
    enter(patches.ray_data.answer_spark_calls(ray_data_calls.from_spark, ray_data_calls.to_spark))
    enter(patches.ray_data.free_dropped_blocks())
    enter(patches.ray_data.keep_lazy_blocks_small())
    enter(patches.ray_data.filter_false_hang_warning(address, capacity.can_get_cpus))
    enter(patches.pools.size_by_capacity(capacity))
    enter(patches.train.check_storage(StorageCheck(spec, operations.events)))


def _make_runtime(spec: ClusterSpec, parts: Parts, address: str, waiter: Waiter) -> Runtime:
    """Makes the cluster known to this process, to the platform and to `attach`."""
    name, security, platform = spec.settings.name, spec.security, spec.platform
    operations = parts.operations
    lifetime, head = operations.lifetime, operations.head
    # The patches go on first, so that they are still there while the user is disconnected.
    _apply_patches(spec, operations, address)
    connection = DriverConnection(name, address, operations)
    # A close runs these three first, from the bottom up.
    lifetime.on_close(connection.leave)
    lifetime.on_close(lambda: operations.observer.enter_phase(Phase.CLOSING))
    lifetime.on_close(connection.wait_for_cause_of_error)
    platform.on_head(spec.cluster_id, head.client_port, str(head.folder.ray))
    if operations.dashboard_link:
        platform.on_dashboard(head.spec.ports["dashboard_port"], dashboard_path(security.read_key))
    metrics = join_address(spec.application.head_host, head.metrics_port)
    client = f"ray://{address.rpartition(':')[0]}:{head.client_port}"
    addresses = Addresses(
        gcs=address,
        client=ClientAddress.of(client, security.for_callers(head.folder)),
        job_server=parts.job_server_url,
        status_page=parts.status_page_link,
        autoscaler_metrics=f"http://{metrics}/metrics",
        dashboard=operations.dashboard_link,
    )
    Record(
        release=__version__,
        name=name,
        cluster_id=spec.cluster_id,
        address=address,
        job_server_url=addresses.job_server,
        dashboard_link=addresses.dashboard,
        status_page_link=addresses.status_page,
    ).write(head.folder)
    lifetime.on_close(lambda: head.folder.erase(head.folder.record))
    return Runtime(
        name=name,
        cluster_id=spec.cluster_id,
        spark=spec.application.session,
        config=spec.config,
        plan=spec.settings.plan,
        addresses=addresses,
        lifetime=lifetime,
        tls_for_rows=security.for_rows(),
        _jobs=spec.application.jobs,
        _operations=operations,
        _reporter=parts.reporter,
        _waiter=waiter,
        _connection=connection,
    )


def _how_others_connect(
    name: str, security: Security, head: NodeFolder, has_dashboard: bool
) -> str:
    """Advice for the user's other processes. Empty if Ray's defaults already let them in."""
    if not variables.changes(security.for_callers(head), {}):
        return ""
    source = f"first run `source {head.connection_variables}`."
    if not security.token:
        return f"For ray.init() or Ray's commands in another process, {source}"
    steps = (
        f"Another process joins with ray.init(ray_on_spark.attach({name!r}).address). For a bare "
        f"ray.init() or Ray's commands, {source}"
    )
    if has_dashboard and not security.ray_checks_token:
        steps += (
            " From another host or account, `ray job submit` needs "
            """--headers '{"Authorization": "Bearer TOKEN"}', with Ray's token from """
            f"{ray_token.source()}."
        )
    return steps
