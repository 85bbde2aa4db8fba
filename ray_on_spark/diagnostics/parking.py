"""Makes Spark need the worker's slots, and then Ray need them back."""

from __future__ import annotations

import functools

from ray_on_spark_server.nodes import Cause

from ..config.units import counted
from . import on_hosts
from .report import Finding
from .small_cluster import SmallCluster
from .spark_side import SparkSide

# How long each of the query's tasks lasts. If the worker is slow to notice, the last task gets the
# slot of another, so there is a longer try. A worker that cannot park waits some seconds by design.
_TASK_SECONDS = (2.0, 12.0)
_RESERVE = "Leave Spark some slots, with max_workers or reserve_for_spark."


def check_parking(spark: SparkSide, small: SmallCluster) -> Finding:
    if spark.is_connect:
        why = "Workers do not park over Spark Connect."
        return Finding("skipped", why, "Leave Spark some slots, with max_workers.")
    if not small.config.lend_to_spark:
        return Finding("skipped", "lend_to_spark is off.")
    if small.group.has_own_executors:
        return Finding("skipped", "Under dynamic allocation, this worker has its own executor.")
    task_gpus = float(spark.application.conf.get("spark.task.resource.gpu.amount", 0))
    if task_gpus and not small.group.shape.gpus:
        return Finding("skipped", "Spark's tasks each need a GPU, and this worker holds none.")

    cluster, worker = small.cluster, small.worker()
    parked_before = cluster.usage().parked_seconds
    for seconds in _TASK_SECONDS if worker.can_park else _TASK_SECONDS[-1:]:
        if not (slots := cluster.status().slots.total or 0):
            return Finding("warning", "Spark's slots cannot be read, so none are lent.", _RESERVE)
        spark.run(functools.partial(on_hosts.hold_slot, seconds), slots)
        status = cluster.status()
        has_parked = cluster.usage().parked_seconds > parked_before
        ending = next((it for it in status.ended_nodes if it.node_id == worker.node_id), None)
        if has_parked or ending:
            break
    query = f"a Spark query of {counted(slots, 'task')}, one for each slot"
    if ending and ending.cause != Cause.LENT.value:
        return Finding("failed", f"The worker ended under {query}: {ending.cause}. {ending.detail}")
    if not (has_parked or ending):
        return Finding("failed", f"The worker kept its slots from {query}.\n{status}", _RESERVE)

    ran_on = small.run_task()["ray_node_id"]
    if ending:
        return Finding(
            "warning",
            f"The worker cannot park here, so it ended for {query}. A new one then ran a task.",
            f"A worker that holds an object or an actor will keep its slots. {_RESERVE}",
        )
    if ran_on != worker.ray_node_id:
        lost = f"The worker parked for {query}, but did not come back.\n{cluster.status()}"
        return Finding("failed", lost, "Pass lend_to_spark=False.")
    return Finding(
        "ok", f"The worker parked for {query}. The same Ray node came back and ran a task."
    )
