"""Waits until Spark can get a slot for a transfer, or says why it cannot.

That takes more than a glance only where no worker can park and Spark cannot be given extra cores.
`placement` has the rules.
"""

import time

from ray_on_spark.data import leases, placement
from ray_on_spark.data.blocks import Block, locate
from ray_on_spark.data.transfer import POLL_SECONDS, Transfer
from ray_on_spark.reporting.status import NodeStatus

_WAITING = "waiting for a Ray worker to fall idle, so that Spark can have its slot"


def choose_receiving_nodes(transfer: Transfer) -> list[NodeStatus]:
    """Waits until there are nodes that can hold the blocks of `to_ray`, and returns them."""
    cluster = transfer.cluster
    status = cluster.last_status()
    if (chosen := placement.workers(status)) and placement.spark_has_slot(status):
        return chosen
    deadline = time.monotonic() + placement.SECONDS_TO_FALL_IDLE
    swept = False
    while True:
        status = cluster.status()
        chosen = placement.choose_receivers(status)
        if not chosen and transfer.spark_can_grow(status):
            chosen = placement.workers(status)
        if chosen:
            return chosen
        if not placement.workers(status):
            if transfer.wait_for_cpu() == (head := placement.head(status)).ray_node_id:
                return [head]  # a head that was given CPUs is meant to do work
            deadline = time.monotonic() + placement.SECONDS_TO_FALL_IDLE
        elif not placement.can_spare_a_worker(status) or time.monotonic() > deadline:
            raise transfer.error(placement.why_spark_cannot_run(status))
        elif not swept:
            leases.sweep()
            swept = True
        transfer.report(_WAITING)
        time.sleep(POLL_SECONDS)


def require_slot_for_spark(transfer: Transfer, blocks: list[Block]) -> None:
    """Returns once Spark can get a slot to read `blocks` in, and raises if it cannot."""
    if placement.spark_has_slot(transfer.cluster.last_status()):
        return
    if placement.spark_has_slot(status := transfer.cluster.status()):
        return
    if placement.can_spare_a_worker(status) and _wait_for_lendable_worker(transfer, blocks):
        return
    if not transfer.spark_can_grow(status := transfer.cluster.status()):
        raise transfer.error(placement.why_spark_cannot_run(status))


def _wait_for_lendable_worker(transfer: Transfer, blocks: list[Block]) -> bool:
    began = time.monotonic()
    swept = False
    while time.monotonic() - began < placement.SECONDS_TO_FALL_IDLE:
        status = transfer.cluster.status()
        # The status may be older than the blocks, so idleness alone is not believed.
        serving = set(placement.choose_serving_nodes(locate(blocks), status))
        idle = {node.ray_node_id for node in placement.idle_workers(status)}
        if placement.spark_has_slot(status) or idle - serving:
            return True
        if not swept:
            leases.sweep()
            swept = True
        transfer.report(_WAITING)
        time.sleep(POLL_SECONDS)
    return False
