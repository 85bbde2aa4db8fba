"""Turns the text of Spark's error for a node's job, task or executor into an `Ending`."""

from __future__ import annotations

import re

from ..nodes import ALL_JOBS_CANCELLED, Cause, Ending

_KILLED_BY_YARN = re.compile(r"Container killed by YARN for exceeding.*?limits\.( .*? used\.)?")
_SIGKILL = re.compile(r"[Ee]xit (?:code|status)(?::| is)? 137\b")


def read_executor_loss(text: str) -> Ending:
    if found := _KILLED_BY_YARN.search(text):
        return Ending(Cause.OUT_OF_MEMORY, found[0])
    if "OOMKilled" in text:
        return Ending(Cause.OUT_OF_MEMORY, "Its executor's pod was killed for memory.", 137)
    return Ending(Cause.EXECUTOR_LOST, text[:2000], 137 if _SIGKILL.search(text) else None)


def read_spark_error(text: str, otherwise: Cause) -> Ending:
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("\t")]
    detail = "\n".join(lines)[:2000]
    if "cancellation of all jobs" in text:
        return ALL_JOBS_CANCELLED
    if re.search(r"SPARK_JOB_CANCELLED|Job \d+ cancelled|OPERATION_CANCELED", text):
        return Ending(Cause.CANCELLED)
    if "ExecutorLostFailure" in text:
        return read_executor_loss(detail)
    if "Python worker exited unexpectedly" in text:
        return Ending(Cause.TASK_KILLED, detail)
    return Ending(otherwise, detail)
