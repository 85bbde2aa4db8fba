"""What a Spark task or a Ray task needs to reach the driver's coordinator about one transfer."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ray_on_spark.data.remote.protocol.channel import Access, Channel, connect
from ray_on_spark.data.remote.protocol.messages import Address, Hello, Message, SparkTask


class Credentials(NamedTuple):
    """The coordinator's address, the cluster's key, and the handler that is to serve the task."""

    function: str  # the public function that was called, for messages
    address: Address
    access: Access
    handler_id: str
    closed_reason_setting: str  # the Spark setting that says why the cluster closed

    @contextlib.contextmanager
    def open_session(self, introduction: Message) -> Iterator[Channel]:
        """Connects to the handler, and sends it `introduction`, which says who is calling."""
        try:
            coordinator = connect(self.address, self.access)
        except OSError as error:
            host, port = self.address
            raise ConnectionError(
                f"{self.function}: the driver does not answer at {host}:{port} ({error}). Either "
                "the Ray cluster has closed, or executors cannot open TCP connections to it."
            ) from None
        with contextlib.closing(coordinator):
            coordinator.wait_at_most(None)  # the coordinator enforces every deadline
            coordinator.send(Hello(self.handler_id))
            coordinator.send(introduction)
            yield coordinator

    def spark_task(self) -> SparkTask:
        """Introduces the Spark task that runs in this thread. Raises if the cluster has closed."""
        from pyspark import TaskContext

        context = TaskContext.get()
        if why := context.getLocalProperty(self.closed_reason_setting):
            raise RuntimeError(f"This DataFrame from {self.function}{why}")
        return SparkTask(context.taskAttemptId(), context.partitionId())
