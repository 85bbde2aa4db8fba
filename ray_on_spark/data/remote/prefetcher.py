"""Reads a Spark task's input ahead while the task's output is stalled, to prevent a hang.

Input and output share one TCP connection with the JVM. Once unread input overfills its buffer,
Linux may drop the very packet that lets the output go on, and both ends then wait for ever.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator

import pyarrow as pa

_STALL_SECONDS = 1.0
_MOST_BYTES_AHEAD = 32 << 20


class Prefetcher:
    """An iterable over Spark's batches. A thread reads some ahead if `writing` takes too long."""

    def __init__(self, batches: Iterable[pa.RecordBatch]) -> None:
        self._batches = iter(batches)
        self._ahead: deque[pa.RecordBatch | BaseException] = deque()
        self._writing_since: float | None = None
        self._reading = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        while True:
            with self._reading:
                batch = self._ahead.popleft() if self._ahead else next(self._batches, None)
            if batch is None:
                return
            if isinstance(batch, BaseException):
                raise batch
            yield batch

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Surrounds the `yield` during which PySpark writes a result to the JVM."""
        self._writing_since = time.monotonic()
        yield
        self._writing_since = None

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_STALL_SECONDS / 2):
            while self._is_stalled():
                with self._reading:
                    if sum(getattr(it, "nbytes", 0) for it in self._ahead) >= _MOST_BYTES_AHEAD:
                        break
                    try:
                        self._ahead.append(next(self._batches))
                    except StopIteration:
                        return
                    except BaseException as error:  # PySpark's own way out is SystemExit
                        self._ahead.append(error)
                        return

    def _is_stalled(self) -> bool:
        since = self._writing_since
        is_long = since is not None and time.monotonic() - since >= _STALL_SECONDS
        return is_long and not self._closed.is_set()
