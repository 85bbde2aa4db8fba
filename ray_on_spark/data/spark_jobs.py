"""Runs a transfer's Spark job, and cancels it when it cannot succeed."""

import contextlib
import functools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ray_on_spark.data import placement
from ray_on_spark.data.transfer import POLL_SECONDS, Transfer
from ray_on_spark_server.spark.jobs import is_connect
from ray_on_spark_server.spark.jvm import same_jvm_thread

SECONDS_FOR_A_SLOT_AFTER_A_LOSS = 60  # Ray may have every slot for a while, to compute a block
_CHECK_SECONDS = 1.0
_SECONDS_TO_PLAN = 300

_Result = TypeVar("_Result")


def run_watched(
    transfer: Transfer,
    spark: Any,
    job: Callable[[], _Result],
    check: Callable[[], None] = lambda: None,
    seconds_for_a_slot: float | None = None,
    tag: str | None = None,
) -> _Result:
    """Runs `job` in the caller's thread and job group, while another thread watches it.

    The watcher cancels the job if `check` raises, or if Spark has had no way to get a slot for
    `seconds_for_a_slot`. The reason is then raised in place of Spark's error.
    """
    failures: list[Exception] = []
    over = threading.Event()

    def watch(cancel: Callable[[], None]) -> None:
        could_run_at = checked_at = time.monotonic()
        try:
            while not over.wait(POLL_SECONDS):
                check()
                if (now := time.monotonic()) - checked_at < _CHECK_SECONDS:
                    continue
                checked_at, status = now, transfer.cluster.last_status()
                # Other Ray work may take the worker that was left for Spark.
                if placement.spark_can_run(status) or transfer.spark_can_grow(status):
                    could_run_at = now
                elif now - could_run_at > (seconds_for_a_slot or placement.SECONDS_TO_FALL_IDLE):
                    raise transfer.error(placement.why_spark_cannot_run(status))
        except Exception as error:
            failures.append(error.with_traceback(None))
            while not over.wait(POLL_SECONDS):  # Spark ignores a cancel before the job starts
                cancel()

    with _cancellable(spark, tag or f"{transfer.name}-{uuid.uuid4().hex}") as cancel:
        watcher = threading.Thread(target=watch, args=(cancel,), name=transfer.name, daemon=True)
        watcher.start()
        try:
            return job()
        except Exception:
            if failures:
                raise failures[0] from None
            raise
        except BaseException:  # Ctrl-C ends only Python's wait for the job
            args = (transfer, cancel)
            threading.Thread(target=_keep_cancelling, args=args, daemon=True).start()
            with contextlib.suppress(Exception):
                cancel()
            raise
        finally:
            over.set()
            watcher.join()


def _keep_cancelling(transfer: Transfer, cancel: Callable[[], None]) -> None:
    """Spark may still be planning the job, and ignores a cancel that comes before it."""
    with contextlib.suppress(Exception):  # Spark may stop
        for _ in range(int(_SECONDS_TO_PLAN / _CHECK_SECONDS)):
            if transfer.cluster.lifetime.closed.wait(_CHECK_SECONDS):
                return
            cancel()


@contextlib.contextmanager
def _cancellable(spark: Any, tag: str) -> Iterator[Callable[[], None]]:
    """Tags this thread's jobs, and gives a function that cancels them from any thread."""
    with contextlib.ExitStack() as stack:
        if is_connect(spark):
            add, remove, cancel = spark.addTag, spark.removeTag, spark.interruptTag
        else:
            context = spark.sparkContext
            stack.enter_context(same_jvm_thread(context))
            add, remove, cancel = context.addJobTag, context.removeJobTag, context.cancelJobsWithTag
        add(tag)
        stack.callback(remove, tag)
        yield functools.partial(cancel, tag)
