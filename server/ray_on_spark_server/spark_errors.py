"""What Spark's error for a node's job or task says about the node."""

from __future__ import annotations

import re

from .nodes import ALL_JOBS_CANCELLED, Cause, Ending


def read_spark_error(text: str, otherwise: Cause) -> Ending:
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("\t")]
    detail = "\n".join(lines)[:2000]
    if "cancellation of all jobs" in text:
        return ALL_JOBS_CANCELLED
    if re.search(r"SPARK_JOB_CANCELLED|Job \d+ cancelled|OPERATION_CANCELED", text):
        return Ending(Cause.CANCELLED)
    if "ExecutorLostFailure" in text:
        return Ending(Cause.EXECUTOR_LOST, detail)
    if "Python worker exited unexpectedly" in text:
        return Ending(Cause.TASK_KILLED, detail)
    return Ending(otherwise, detail)
