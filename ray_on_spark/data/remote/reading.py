"""What a Spark task does for `to_spark`: it has Ray send it each piece of its blocks."""

import contextlib
from collections.abc import Iterable, Iterator

import pyarrow as pa

from ray_on_spark.data.remote.protocol.channel import Channel
from ray_on_spark.data.remote.protocol.credentials import Credentials
from ray_on_spark.data.remote.protocol.listener import Listener


def read_blocks(
    credentials: Credentials, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """The rows of the partitions whose numbers arrive in `batches`."""
    delivered: dict[int, pa.Table] = {}

    def take(sender: Channel) -> None:
        delivery = sender.receive()["delivery"]
        delivered[delivery] = sender.receive_table()
        sender.send()

    with (
        credentials.open_session(**credentials.spark_task()) as coordinator,
        contextlib.closing(Listener(coordinator.own_host, credentials.access, take)) as listener,
    ):
        for number in (it for batch in batches for it in batch.column(0).to_pylist()):
            coordinator.send(partition=number, piece=0, address=listener.address)
            piece, pieces = 0, 1
            while piece < pieces:
                answer = coordinator.answer()
                piece, pieces = piece + 1, answer["pieces"]
                rows = (
                    delivered.pop(answer["delivery"])
                    if "delivery" in answer
                    else coordinator.receive_table()
                )
                delivered.clear()  # what a Ray task sent just before it was lost
                if piece < pieces:  # it comes while Spark reads this one
                    coordinator.send(partition=number, piece=piece, address=listener.address)
                yield from rows.to_batches()
                del rows
