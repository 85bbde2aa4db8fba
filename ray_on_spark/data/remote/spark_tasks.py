"""What a Spark task does in each direction. Both functions are given to `mapInArrow`."""

import contextlib
import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from ray_on_spark.data.remote.arrow_values import conform_batch, pieces
from ray_on_spark.data.remote.channel import Address, Channel, connect, is_local

RECEIPT_COLUMNS = "attempt string, blocks long"


def send_partition(
    receivers: Sequence[Address],
    key: bytes,
    schema: pa.Schema,
    block_bytes: int,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Send one partition as numbered blocks, and return a receipt that names this attempt.

    Spark hands the driver the receipt of exactly one attempt per partition. Blocks that other
    attempts delivered have no receipt, and are dropped.
    """
    from pyspark import TaskContext

    blocks = cut_blocks(batches, schema, block_bytes)
    if (first := next(blocks, None)) is None:
        return
    context = TaskContext.get()
    attempt, count = uuid.uuid4().hex, 0
    turn = context.partitionId() + context.attemptNumber()
    with contextlib.closing(connect_nearest(receivers, key, turn)) as channel:
        for block in itertools.chain([first], blocks):
            channel.send(attempt=attempt, index=count)
            channel.send_table(block)
            count += 1
        channel.send(done=True)
        channel.receive()
    yield pa.RecordBatch.from_pydict({"attempt": [attempt], "blocks": [count]})


def cut_blocks(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, block_bytes: int
) -> Iterator[pa.Table]:
    """Regroup batches, whose columns are in the order of `schema`, into blocks."""
    gathered: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        named = pa.RecordBatch.from_arrays(batch.columns, names=schema.names)
        for piece in pieces(named, block_bytes):
            ready = conform_batch(piece, schema)
            if gathered and size + ready.nbytes > block_bytes:
                yield pa.Table.from_batches(gathered)
                gathered, size = [], 0
            gathered.append(ready)
            size += ready.nbytes
    if gathered:
        yield pa.Table.from_batches(gathered)


def connect_nearest(receivers: Sequence[Address], key: bytes, turn: int) -> Channel:
    """Prefer this host's receivers; `turn` spreads tasks over the equally near."""
    local = [address for address in receivers if is_local(address[0])]
    others = [address for address in receivers if address not in local]
    failures = []
    for group in (local, others):
        for step in range(len(group)):
            host, port = group[(turn + step) % len(group)]
            try:
                return connect((host, port), key)
            except OSError as error:
                failures.append(f"{host}:{port} ({error})")
    raise ConnectionError(
        f"to_ray: this executor can reach no Ray node: {', '.join(failures)}. "
        "Executors must be able to open TCP connections to any port on Ray's hosts."
    )


def fetch_blocks(
    homes: Sequence[Address], key: bytes, batches: Iterable[pa.RecordBatch], notice: str = ""
) -> Iterator[pa.RecordBatch]:
    """Stream the blocks whose numbers arrive in `batches`; block n is served at `homes[n]`.

    `notice` names the setting that says why, once the cluster has closed.
    """
    if notice:
        from pyspark import TaskContext

        if why := TaskContext.get().getLocalProperty(notice):
            raise RuntimeError(why)
    for batch in batches:
        for number in batch.column(0).to_pylist():
            host, port = homes[number]
            try:
                yield from _fetch_block((host, port), key, number)
            except OSError as error:
                raise ConnectionError(
                    f"to_spark: block {number} cannot be read from the Ray node at {host}:{port} "
                    f"({error}). The node was lost, or Ray was shut down, and the data with it: "
                    "make the Dataset again."
                ) from None


def _fetch_block(address: Address, key: bytes, number: int) -> Iterator[pa.RecordBatch]:
    with contextlib.closing(connect(address, key)) as channel:
        channel.send(block=number)
        # Only an explicit end counts, so a broken connection cannot pass for a short block.
        while not (header := channel.receive()).get("done"):
            if "error" in header:
                raise RuntimeError(f"to_spark: block {number}: {header['error']}")
            yield from channel.receive_table().to_batches()
