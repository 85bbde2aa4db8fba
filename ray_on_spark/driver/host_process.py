"""What a cluster changes in the user's process and on its host, each with its undoing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from filelock import FileLock, Timeout

from ray_on_spark_server.spark.jobs import is_connect

from ..errors import ConfigError
from ..node.ray_compat.files import current_cluster_file
from ..node.ray_compat.patching import replaced
from ..node.stable_links import withdraw_address

# The same file as ray.util.spark locks, so that the two launchers exclude each other.
_GLOBAL_LOCK = "/tmp/ray_on_spark_global_cluster.lock"


def before_spark_stops(
    session: Any, action: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Spark tells Python of no stop, and by then Ray would have lost its workers."""
    target = session if is_connect(session) else session.sparkContext
    stop = target.stop

    def act_and_stop() -> None:
        try:
            action()
        finally:
            stop()

    return replaced(target, "stop", act_and_stop)


def safe_from_interrupts(session: Any) -> contextlib.AbstractContextManager[None]:
    if is_connect(session):
        return contextlib.nullcontext()
    from ray_on_spark_server.spark import jvm  # a Connect client may have no Py4J

    return jvm.interrupts_close_one_connection()


@contextlib.contextmanager
def global_lock() -> Iterator[None]:
    lock = FileLock(_GLOBAL_LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except (Timeout, PermissionError):
        raise ConfigError(
            f"This host already has a global Ray cluster, which holds {_GLOBAL_LOCK}. "
            "Shut that one down first."
        ) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def advertised(address: str) -> Iterator[None]:
    """Lets a bare `ray.init()` in any of this user's processes find the cluster."""
    path = current_cluster_file()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(address)
    try:
        yield
    finally:
        withdraw_address(path, address)
