"""What the benchmarks of moving data share."""

import contextlib
import threading
from collections.abc import Iterator

import psutil
from pyspark.sql import DataFrame


def read_every_value(df: DataFrame) -> None:
    df.write.format("noop").mode("overwrite").save()


@contextlib.contextmanager
def driver_growth() -> Iterator[list[float]]:
    """Peak rise in resident megabytes, of this process and of Spark's driver JVM."""
    python = psutil.Process()
    processes = [python, next(child for child in python.children() if child.name() == "java")]
    before = [process.memory_info().rss for process in processes]
    growth, done = [0.0, 0.0], threading.Event()

    def sample() -> None:
        while not done.wait(0.05):
            for place, process in enumerate(processes):
                rise = (process.memory_info().rss - before[place]) / 1e6
                growth[place] = max(growth[place], rise)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield growth
    finally:
        done.set()
