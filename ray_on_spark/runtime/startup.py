"""A cluster's start, from its settings to its minimum workers. One that fails is rolled back."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..config import ClusterConfig
from ..control.picture import Phase
from ..errors import with_short_tracebacks
from ..node.ray_private import ray_connection
from ..node.spec import join_address
from ..progress import Progress
from ..records import Record
from ..sizing import thrift
from ..units import counted
from . import auth, host_process
from .assembly import Parts, assemble
from .blueprint import Blueprint, Mode, draw_up
from .capacity import Capacity
from .driver_connection import DriverConnection
from .lifetime import DID_NOT_START, Lifetime
from .runtime import Addresses, Runtime
from .shared_storage import StorageCheck
from .specs import Specs
from .waiting import Waiter

# On a host with no core to spare, the dashboard and client server begin this long after the start.
_SERVICES_WAIT_AT_MOST = 8.0

_Handle = TypeVar("_Handle")


@with_short_tracebacks
def start(
    session: Any, config: ClusterConfig, mode: Mode, handle_for: Callable[[Runtime], _Handle]
) -> tuple[Runtime, _Handle]:
    """`handle_for` makes what the platform and the user are given."""
    began = time.monotonic()
    with contextlib.ExitStack() as rollback:
        with Progress(config.progress) as progress:
            blueprint = draw_up(session, config, mode, progress)
            name = blueprint.settings.name
            progress.update(f"Starting Ray cluster {name}")
            lifetime = Lifetime(name)
            rollback.callback(ray_connection.stop_refusing)  # the exception tells of it
            rollback.callback(lifetime.close, DID_NOT_START)
            parts, address = _start_head(blueprint, lifetime, began + config.startup_timeout)
            operations = parts.operations
            waiter = Waiter(name, config, blueprint.settings.plan, operations)
            runtime = _hand_over(blueprint, parts, address, waiter)
            operations.observer.reach(Phase.AWAITING_WORKERS)
            operations.threads.loop.wake()
            operations.threads.reporter.wake()
            running = waiter.wait_for_minimum(began, mode.settle_for_fewer, progress)
            operations.head.start_services(within=_SERVICES_WAIT_AT_MOST)
            operations.observer.reach(Phase.RUNNING)
            link = runtime.addresses.dashboard
            if config.head_node_options.get("dashboard_port") and link:
                runtime.wait_for_services()  # who names the port will call it without asking us
        progress.say(
            f"Ray cluster {name} is up with {counted(running, 'worker')} after "
            f"{time.monotonic() - began:.1f} s.{f' Dashboard: {link}' if link else ''}"
        )
        handle = handle_for(runtime)
        blueprint.platform.on_started(handle)
        rollback.pop_all()
    return runtime, handle


def _start_head(blueprint: Blueprint, lifetime: Lifetime, deadline: float) -> tuple[Parts, str]:
    """Returns when it is up, and this process and its Spark tasks can find it."""
    application = blueprint.application
    if blueprint.mode.is_global:
        lifetime.enter(host_process.global_lock())
    application.jobs.set_for_now(blueprint.settings.plan.spark_settings)
    lifetime.on_close(lambda: application.jobs.set_for_now({}))
    token, token_variables = auth.ray_token(application.ray_release)
    parts = assemble(blueprint, Specs(blueprint, token, secrets.token_urlsafe(32)), lifetime)
    address = parts.operations.head.wait_until_ready(deadline)
    parts.operations.threads.ray_reader.wake()
    thrifty = thrift.for_sparks_python(blueprint.settings.plan.executors_container)
    application.jobs.give_to_users_tasks(
        auth.for_spark_tasks(token, application.ray_release) | thrifty
    )
    lifetime.on_close(lambda: application.jobs.give_to_users_tasks({}))
    lifetime.enter(host_process.environment({**token_variables, "RAY_ADDRESS": address}))
    head = parts.operations.head.view().node
    assert head and head.ray_node_id
    lifetime.enter(ray_connection.attached_to_head(address, head.ray_node_id))
    ray_connection.forget_autoscaler_version()
    lifetime.on_close(ray_connection.forget_autoscaler_version)
    if blueprint.mode.is_global:
        lifetime.enter(host_process.advertised(address))
    return parts, address


def _hand_over(blueprint: Blueprint, parts: Parts, address: str, waiter: Waiter) -> Runtime:
    name, spark, platform = (
        blueprint.settings.name,
        blueprint.application.session,
        blueprint.platform,
    )
    operations = parts.operations
    lifetime, head = operations.lifetime, operations.head
    lifetime.enter(
        host_process.before_spark_stops(spark, lambda: lifetime.close("Spark has stopped."))
    )
    connection = DriverConnection(name, address, operations)
    lifetime.on_close(connection.leave)
    lifetime.on_close(lambda: operations.observer.reach(Phase.CLOSING))
    parts.chores.append(connection.adapt_ray)
    capacity = Capacity(address, operations, blueprint.config.startup_timeout)
    lifetime.enter(ray_connection.pools_sized_by(capacity))
    lifetime.enter(ray_connection.storage_checked_by(StorageCheck(blueprint, operations.events)))
    platform.on_head(blueprint.cluster_id, head.client_port, str(head.folder.ray))
    if operations.dashboard_link:
        platform.on_dashboard(head.spec.ports["dashboard_port"])
    metrics = join_address(blueprint.application.head_host, head.metrics_port)
    addresses = Addresses(
        gcs=address,
        client=f"ray://{address.rpartition(':')[0]}:{head.client_port}",
        job_server=parts.job_server_url,
        status_page=parts.status_page_link,
        autoscaler_metrics=f"http://{metrics}/metrics",
        dashboard=operations.dashboard_link,
    )
    Record(
        name=name,
        cluster_id=blueprint.cluster_id,
        address=address,
        job_server_url=addresses.job_server,
        dashboard_link=addresses.dashboard,
        status_page_link=addresses.status_page,
    ).write(head.folder)
    lifetime.on_close(lambda: head.folder.erase(head.folder.record))
    return Runtime(
        name,
        blueprint.cluster_id,
        spark,
        blueprint.config,
        blueprint.settings.plan,
        addresses,
        lifetime,
        blueprint.mode.reword,
        operations,
        parts.reporter,
        waiter,
        connection,
    )
