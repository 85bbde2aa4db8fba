"""A Dataset's blocks: executing them, locating them, and dividing them among Spark's tasks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ray
import ray.data

from ray_on_spark.data.ray_compat import stored_bundles
from ray_on_spark.data.remote import client_proxy
from ray_on_spark.data.remote_calls import in_cluster
from ray_on_spark.data.transfer import Transfer

# Ray sends a task's result to the driver if it is smaller than this, and stores it on no node.
SMALL_BYTES = 100 << 10
_PIECE_BYTES = 32 << 20
_LARGE_BYTES, _PARTITION_BYTES = 8 << 20, 128 << 20
_TASKS_FOR_EACH_SLOT = 2


@dataclass
class Block:
    """One table in Ray's object store. Spark reads it in pieces: row ranges of up to 32 MiB."""

    reference: ray.ObjectRef
    rows: int
    size: int

    @property
    def is_small(self) -> bool:
        return self.size < SMALL_BYTES

    def cuts(self) -> list[int]:
        """The row numbers at which its pieces begin, followed by its number of rows."""
        pieces = max(1, min(self.rows, -(-self.size // _PIECE_BYTES)))
        return [self.rows * place // pieces for place in range(pieces + 1)]


def partitions_of(sizes: Sequence[int], slots: int) -> list[list[int]]:
    """For each Spark partition, the numbers of its blocks. Large neighbours may share one."""
    most = min(_PARTITION_BYTES, sum(sizes) / (_TASKS_FOR_EACH_SLOT * slots))
    partitions: list[list[int]] = []
    filled = math.inf
    for number, size in enumerate(sizes):
        if size < _LARGE_BYTES or filled + size / 2 > most:
            partitions.append([])
            filled = 0 if size >= _LARGE_BYTES else math.inf
        partitions[-1].append(number)
        filled += size
    return partitions


def execute(transfer: Transfer, dataset: ray.data.Dataset) -> list[Block]:
    """Runs the Dataset, unless it is materialized already, and returns its blocks in order."""
    if not isinstance(dataset, ray.data.dataset.MaterializedDataset):
        transfer.require_cpu()
    elif (bundles := stored_bundles(dataset)) is not None:
        return [Block(*it) for bundle in bundles for it in client_proxy.blocks_in(bundle)]
    with transfer.reporting(lambda: "running the Dataset"):
        return [Block(*it) for it in in_cluster(client_proxy.executed, dataset)]


def locate(blocks: list[Block]) -> list[list[str]]:
    """The Ray nodes that have a copy of each block."""
    return list(in_cluster(client_proxy.locations, [block.reference for block in blocks]))
