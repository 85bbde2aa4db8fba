"""What a Spark task does for `to_spark`: it has Ray send it each piece of its blocks."""

import contextlib
from collections.abc import Iterable, Iterator

import pyarrow as pa

from ray_on_spark.data.remote.protocol.channel import Channel
from ray_on_spark.data.remote.protocol.credentials import Ticket
from ray_on_spark.data.remote.protocol.listener import Listener


def read_blocks(ticket: Ticket, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """The rows of the partitions whose numbers arrive in `batches`."""
    delivered: dict[int, pa.Table] = {}

    def take(sender: Channel) -> None:
        delivery = sender.receive()["delivery"]
        delivered[delivery] = sender.receive_table()
        sender.send()

    with (
        ticket.visit(**ticket.spark_task()) as desk,
        contextlib.closing(Listener(desk.own_host, ticket.access, take)) as listener,
    ):
        for number in (it for batch in batches for it in batch.column(0).to_pylist()):
            desk.send(partition=number, piece=0, address=listener.address)
            piece, pieces = 0, 1
            while piece < pieces:
                answer = desk.answer()
                piece, pieces = piece + 1, answer["pieces"]
                rows = (
                    delivered.pop(answer["delivery"])
                    if "delivery" in answer
                    else desk.receive_table()
                )
                delivered.clear()  # what a Ray task sent just before it was lost
                if piece < pieces:  # it comes while Spark reads this one
                    desk.send(partition=number, piece=piece, address=listener.address)
                yield from rows.to_batches()
                del rows
