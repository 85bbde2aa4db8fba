"""Runs an RDD's job, and cancels it."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.serializers import CPickleSerializer

from .availability import JvmCalls, is_refusal
from .catalog import BACKGROUND_JOBS, JOB_GROUPS


def prepare(rdd: Any, without: Collection[str]) -> Any:
    """Pickles the RDD's function now, without those environment variables.

    An executor reuses a Python worker only for a task with the same environment.
    """
    context = rdd.ctx
    kept = {name: it for name, it in context.environment.items() if name not in without}
    rdd.ctx = object.__new__(type(context))
    vars(rdd.ctx).update(vars(context), environment=kept)
    getattr(rdd, "_jrdd", None)
    return rdd


class SubmittedJob:
    """Create it and ask for its result in one thread, which has set the job group."""

    def __init__(self, calls: JvmCalls, rdd: Any, group_id: str) -> None:
        self.job_id: int | None = None  # None where Spark does not tell
        self._calls = calls
        self._rdd = rdd
        self._group_id = group_id
        self._future: Any = None
        if not calls.has(BACKGROUND_JOBS):
            return
        # RDD.collect counts its calls in one variable for all threads (SCCallSiteSync, as of
        # PySpark 4.3). While a node's job ran, the user's jobs would lose their call sites.
        try:
            self._future = rdd._jrdd.collectAsync()
        except Exception as error:
            if not is_refusal(error):
                raise
            calls.record_failure(BACKGROUND_JOBS, error)
            return
        with calls.attempt(BACKGROUND_JOBS):
            self.job_id = int(self._future.jobIds()[0])

    def is_done(self) -> bool:
        """True also where Spark does not tell, so that no one waits for it."""
        with self._calls.attempt(BACKGROUND_JOBS):
            return self._future is None or bool(self._future.isDone())
        return True

    def cancel(self) -> None:
        """Safe to repeat. Spark warns of each cancel of a job group that has no job."""
        if self.job_id is not None and self._calls.has(BACKGROUND_JOBS):
            with self._calls.attempt(BACKGROUND_JOBS):
                self._calls.scala.cancelJob(self.job_id, "by Ray on Spark")
                return
        with self._calls.need(JOB_GROUPS):
            self._calls.context.cancelJobGroup(self._group_id)

    def result(self) -> list[Any]:
        if self._future is not None:
            try:
                batches = self._future.get()
            except Py4JJavaError as error:
                raise self._unwrapped(error) from None
            except Exception as error:
                if not is_refusal(error):
                    raise
                self._calls.record_failure(BACKGROUND_JOBS, error)
                self.cancel()  # its result cannot be fetched, so the job is run again
            else:
                serializer = CPickleSerializer()
                return [item for batch in batches for item in serializer.loads(bytes(batch))]
        # Unlike RDD.collect, this keeps the call site, by which our stages are known.
        return list(self._calls.context.runJob(self._rdd, list))

    def _unwrapped(self, error: Any) -> Any:
        """The future wraps what Spark said."""
        with self._calls.attempt(BACKGROUND_JOBS):
            if cause := error.java_exception.getCause():
                return Py4JJavaError("Spark's job failed.\n", cause)
        return error
