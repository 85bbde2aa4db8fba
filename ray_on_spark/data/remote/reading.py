"""How a piece of a block gets from Ray to Spark for `to_spark`.

`read_blocks` runs in the Spark task, and asks the coordinator for each piece. `send_piece` runs in
the Ray task that the coordinator then starts on the block's node.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from ray_on_spark.data.remote.block_tasks import Target, as_table
from ray_on_spark.data.remote.protocol.channel import Access, Channel, connect, digest
from ray_on_spark.data.remote.protocol.credentials import Credentials
from ray_on_spark.data.remote.protocol.listener import Listener
from ray_on_spark.data.remote.protocol.messages import (
    Ack,
    Address,
    PieceHeader,
    PieceReady,
    PieceRequest,
)


class Piece(NamedTuple):
    """A range of a block's rows, and what the block must still be like if Ray recomputes it."""

    start: int
    stop: int
    block_rows: int
    digest: int | None  # None for a block from to_ray, which is checked as it is computed again


def read_blocks(
    credentials: Credentials, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """The function for `mapInArrow`. Yields the rows of each partition numbered in `batches`."""
    delivered: dict[int, pa.Table] = {}

    def take(sender: Channel) -> None:
        delivery = sender.receive(PieceHeader).delivery
        delivered[delivery] = sender.receive_table()
        sender.send(Ack())

    with (
        credentials.open_session(credentials.spark_task()) as coordinator,
        contextlib.closing(Listener(coordinator.own_host, credentials.access, take)) as listener,
    ):
        for number in (it for batch in batches for it in batch.column(0).to_pylist()):
            coordinator.send(PieceRequest(number, 0, listener.address))
            piece, pieces = 0, 1
            while piece < pieces:
                ready = coordinator.receive(PieceReady)
                piece, pieces = piece + 1, ready.pieces
                if ready.delivery is None:
                    rows = coordinator.receive_table()
                else:
                    rows = delivered.pop(ready.delivery)
                delivered.clear()  # drops a duplicate from a Ray task that died and was retried
                if piece < pieces:  # the next piece travels while Spark reads this one
                    coordinator.send(PieceRequest(number, piece, listener.address))
                yield from rows.to_batches()
                del rows


def send_piece(
    block: Any, piece: Any, target: Any, address: Address, access: Access, delivery: int
) -> bool:
    """Sends a piece to the Spark task at `address`. Returns False if the block has changed.

    `piece` and `target` come as plain tuples, since their classes would be pickled for every call.
    """
    if (rows := cut(block, Piece(*piece), Target(*target))) is None:
        return False
    with contextlib.closing(connect(address, access)) as reader:
        reader.send(PieceHeader(delivery))
        reader.send_table(rows)
        reader.receive(Ack)
    return True


def cut(block: Any, piece: Piece, target: Target) -> pa.Table | None:
    """The piece's rows in the target's schema. None if the block no longer has the rows it had."""
    table = as_table(block)
    rows = table[piece.start : piece.stop]
    if table.num_rows != piece.block_rows or (
        piece.digest is not None and piece.digest != digest(rows)
    ):
        return None
    return pa.Table.from_batches(list(target.batches(rows)))
