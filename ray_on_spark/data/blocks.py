"""A Dataset's blocks: making them, finding them, and moving them off a worker that Spark needs."""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import ray
import ray.data
import ray.experimental

from ray_on_spark.data import leases, placement
from ray_on_spark.data.remote.ray_helpers import kept_on_node
from ray_on_spark.data.remote_calls import on_node
from ray_on_spark.data.transfer_context import POLL_SECONDS, Transfer

_WORKERS_TO_TRY = 2


@dataclass
class Block:
    reference: ray.ObjectRef
    rows: int
    size: int


def execute(transfer: Transfer, dataset: ray.data.Dataset) -> list[Block]:
    if not isinstance(dataset, ray.data.dataset.MaterializedDataset):
        if not ray.cluster_resources().get("CPU"):
            transfer.wait_for_cpu()  # Ray Data would wait forever for a worker that cannot come
        dataset = dataset.materialize()
    return [
        Block(reference, metadata.num_rows, metadata.size_bytes or 0)
        for bundle in dataset.iter_internal_ref_bundles()
        for reference, metadata in zip(bundle.block_refs, bundle.metadata, strict=True)
    ]


def locate(blocks: list[Block]) -> list[list[str]]:
    """The Ray nodes that have a copy of each block."""
    found = ray.experimental.get_object_locations([block.reference for block in blocks])
    return [found.get(block.reference, {}).get("node_ids", []) for block in blocks]


def make_room_for_spark(
    transfer: Transfer, blocks: list[Block], occupied_before: Collection[str], *, movable: bool
) -> None:
    """Return once Spark can get a slot. Blocks that the caller holds too are not `movable`."""
    status = transfer.cluster.status()
    if placement.spark_has_slot(status):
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


def _move_off(transfer: Transfer, blocks: list[Block], spare: str, keepers: list[str]) -> None:
    leaving = [block for block, at in zip(blocks, locate(blocks), strict=True) if spare in at]
    held = _bytes_by_node(blocks)
    # One block a keeper at a time: tasks that ask for no CPU would each get a new process.
    for start in range(0, len(leaving), len(keepers)):
        transfer.report(f"freeing a worker for Spark, {start} of {len(leaving)} blocks moved")
        keepers.sort(key=lambda node_id: (not held[node_id], held[node_id]))
        wave = list(zip(leaving[start : start + len(keepers)], keepers, strict=False))
        for block, keeper in wave:
            block.reference = on_node(kept_on_node, keeper, max_retries=0).remote(block.reference)
            held[keeper] += block.size
        copies = [block.reference for block, _ in wave]
        ray.wait(copies, num_returns=len(copies), fetch_local=False)


def _wait_for_lendable_worker(transfer: Transfer, blocks: list[Block]) -> bool:
    began = time.monotonic()
    swept = False
    while time.monotonic() - began < placement.PATIENCE_SECONDS:
        status = transfer.cluster.status()
        # The status may be older than the blocks, so idleness alone is not believed.
        homes = set(placement.choose_homes(locate(blocks), status))
        idle = {node.ray_node_id for node in placement.idle_workers(status)}
        if placement.spark_has_slot(status) or idle - homes:
            return True
        if not swept:
            leases.sweep()
            swept = True
        transfer.report("waiting for a Ray worker to fall idle, so that Spark can have its slot")
        time.sleep(POLL_SECONDS)
    return False
