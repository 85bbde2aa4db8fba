"""Resource profiles, built once per application and shape.

Spark never drops a profile, and under dynamic allocation each one gets executors of its own.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from pyspark.resource import ExecutorResourceRequests, ResourceProfileBuilder, TaskResourceRequests

from ..nodes import TaskShape
from .jobs import is_connect

_profiles: weakref.WeakKeyDictionary[Any, dict[TaskShape, Any]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def profile_for(application: Any, shape: TaskShape, conf: Callable[[], dict[str, str]]) -> Any:
    with _lock:
        profiles = _profiles.setdefault(application, {})
        if shape not in profiles:
            built = _build(shape, conf())
            profiles[shape] = _on_server(application, built) if is_connect(application) else built
        return profiles[shape]


def _on_server(session: Any, built: Any) -> Any:
    """Registers the profile with the Connect server.

    PySpark, as of 4.3, sends it through the calling thread's active session, and our threads have
    none.
    """
    from pyspark.sql.connect.resource.profile import ResourceProfile

    type(session)._active_session.session = session  # noqa: SLF001
    return ResourceProfile(built.executorResources, built.taskResources)


def _build(shape: TaskShape, conf: dict[str, str]) -> Any:
    builder, task = ResourceProfileBuilder(), TaskResourceRequests().cpus(shape.cpus)
    if shape.gpus:
        task = task.resource("gpu", shape.gpus)
        # A profile's own executors get the default cores and memory, but no GPUs.
        if conf.get("spark.dynamicAllocation.enabled", "").strip().lower() == "true":
            amount, script, vendor = (
                conf.get(f"spark.executor.resource.gpu.{key}", "")
                for key in ("amount", "discoveryScript", "vendor")
            )
            executor = ExecutorResourceRequests().resource("gpu", int(amount), script, vendor)
            builder.require(executor.cores(int(conf.get("spark.executor.cores", shape.cpus))))
    return builder.require(task).build
