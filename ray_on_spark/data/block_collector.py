"""Takes ownership of the blocks that receivers get while a Spark job runs."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ray

from ray_on_spark.data import placement
from ray_on_spark.data.transfer_context import POLL_SECONDS, Transfer

_TAKE_SECONDS = 2.0
_CHECK_SECONDS = 1.0

# The Spark task attempt that sent a block, and the block's place in it.
BlockName = tuple[str, int]


class BlockCollector:
    """Works in a thread, so that the Spark job runs in the caller's, in the caller's job group."""

    def __init__(
        self, transfer: Transfer, receivers: Mapping[str, Any], cancel_job: Callable[[], None]
    ) -> None:
        self.failure: Exception | None = None
        self.tensor_widths: set[tuple[int, ...]] = set()  # of each block, by column
        self._transfer = transfer
        self._receivers = receivers
        self._cancel_job = cancel_job
        self._blocks: dict[BlockName, ray.ObjectRef] = {}
        self._rows = self._bytes = 0
        self._spark_ran_at = self._checked_at = time.monotonic()
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="to_ray", daemon=True)

    def __enter__(self) -> "BlockCollector":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._thread.join()
        self._blocks.clear()  # a traceback that mentions this object must not pin them

    def claim(self, names: Sequence[BlockName]) -> list[ray.ObjectRef]:
        """Wait for blocks that a receiver has acknowledged."""
        with self._changed:
            self._changed.wait_for(
                lambda: self.failure or all(name in self._blocks for name in names)
            )
        if self.failure:
            raise self.failure
        return [self._blocks[name] for name in names]

    def _run(self) -> None:
        try:
            self._gather()
        except Exception as error:
            with self._changed:
                self.failure = error.with_traceback(None)
                self._changed.notify_all()
            # Spark ignores a cancellation that comes before the job.
            while not self._stopping.wait(POLL_SECONDS):
                self._cancel_job()

    def _gather(self) -> None:
        asked: dict[ray.ObjectRef, tuple[str, ray.ObjectRef]] = {}

        def ask(node_id: str) -> None:
            take = self._receivers[node_id].hand_over.options(num_returns=2)
            block, label = take.remote(_TAKE_SECONDS)
            asked[label] = node_id, block

        for node_id in self._receivers:
            ask(node_id)
        while not self._stopping.is_set():
            for label in ray.wait(list(asked), timeout=POLL_SECONDS)[0]:
                node_id, block = asked.pop(label)
                self._record(node_id, label, block)
                ask(node_id)
            self._transfer.report(f"{self._rows:,} rows, {self._bytes >> 20:,} MiB received")
            self._check_that_spark_can_run()

    def _record(self, node_id: str, label: ray.ObjectRef, block: ray.ObjectRef) -> None:
        try:
            arrival = ray.get(label)
        except ray.exceptions.RayError as error:
            raise self._transfer.explain(error, node_id) from None
        if arrival is None:
            return
        attempt, index, rows, size, widths = arrival
        self.tensor_widths.add(tuple(widths))
        self._rows += rows
        self._bytes += size
        self._spark_ran_at = time.monotonic()
        with self._changed:
            self._blocks[attempt, index] = block
            self._changed.notify_all()

    def _check_that_spark_can_run(self) -> None:
        """Other Ray work may take the worker that was left for Spark."""
        now = time.monotonic()
        if now - self._checked_at < _CHECK_SECONDS:
            return
        self._checked_at = now
        status = self._transfer.cluster.status()
        if placement.spark_can_run(status) or self._transfer.spark_can_grow(status):
            self._spark_ran_at = now
        elif now - self._spark_ran_at > placement.PATIENCE_SECONDS:
            raise self._transfer.error(placement.why_spark_cannot_run(status))
