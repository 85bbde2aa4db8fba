"""Leaves Spark a slot for a transfer, by keeping blocks off a worker or moving them off it.

This matters only where no worker can park. `placement` has the rules, and this module waits and
acts.
"""

import time
from collections import Counter
from collections.abc import Collection

import ray

from ray_on_spark.data import leases, placement
from ray_on_spark.data.blocks import Block, locate
from ray_on_spark.data.remote.block_tasks import copy
from ray_on_spark.data.remote_calls import near, remote_call
from ray_on_spark.data.transfer import POLL_SECONDS, Transfer
from ray_on_spark.reporting.status import NodeStatus

_WORKERS_TO_TRY = 2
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


def free_a_slot_for_spark(
    transfer: Transfer, blocks: list[Block], occupied_before: Collection[str], *, movable: bool
) -> None:
    """Returns once Spark can get a slot to read `blocks` in, and raises if it cannot.

    Blocks are `movable` unless the user holds them too, in which case a copy would free nothing.
    """
    if placement.spark_has_slot(transfer.cluster.last_status()):
        return
    if placement.spark_has_slot(status := transfer.cluster.status()):
        return
    if placement.can_spare_a_worker(status):
        held = _bytes_by_node(blocks)
        # A worker that was occupied before the Dataset ran probably still is.
        candidates = sorted(
            map(placement.ray_id, placement.workers(status)),
            key=lambda node_id: (node_id in occupied_before, held[node_id]),
        )
        for spare in candidates[: _WORKERS_TO_TRY if movable else 1]:
            if movable:
                _move_off(transfer, blocks, spare, [node for node in candidates if node != spare])
            if _wait_for_lendable_worker(transfer, blocks):
                return
    status = transfer.cluster.status()
    if not transfer.spark_can_grow(status):
        advice = "" if movable else " to_spark can move the blocks of an unmaterialized Dataset."
        raise transfer.error(placement.why_spark_cannot_run(status) + advice)


def _bytes_by_node(blocks: list[Block]) -> Counter[str]:
    held: Counter[str] = Counter()
    for block, nodes in zip(blocks, locate(blocks), strict=True):
        held.update(dict.fromkeys(nodes, block.size))
    return held


def _move_off(transfer: Transfer, blocks: list[Block], spare: str, targets: list[str]) -> None:
    """Replaces each block on the node `spare` by a copy on one of `targets`."""
    leaving = [block for block, at in zip(blocks, locate(blocks), strict=True) if spare in at]
    held = _bytes_by_node(blocks)
    # One block for each target at a time, since Ray starts a process for each task without a CPU.
    for start in range(0, len(leaving), len(targets)):
        transfer.report(f"freeing a worker for Spark, {start} of {len(leaving)} blocks moved")
        targets.sort(key=lambda node_id: (not held[node_id], held[node_id]))
        wave = list(zip(leaving[start : start + len(targets)], targets, strict=False))
        for block, target in wave:
            block.reference = remote_call(copy, **near(target)).remote(block.reference)
            held[target] += block.size
        copies = [block.reference for block, _ in wave]
        ray.wait(copies, num_returns=len(copies), fetch_local=False)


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
