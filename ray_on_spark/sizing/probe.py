"""Asks one executor what it has, with one short Spark job."""

from __future__ import annotations

import json
import socket
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait

from ray_on_spark_server.spark.cancels import Cancels
from ray_on_spark_server.spark.jobs import Job, SparkJobs, UnsupportedSpark

from ..errors import ConfigError, StartupError
from ..node import host, ports
from ..node.packaging import portable
from ..node.spec import family_of
from .container import Host

_SECONDS_BEFORE_PROGRESS = 5.0
_SECONDS_TO_END_THE_JOB = 10.0


def this_host() -> Host:
    return Host(**host.facts("DRIVER"))


def probe_executor(
    spark: SparkJobs,
    bind_host: str,
    head_host: str,
    timeout: float,
    say: Callable[[str], None],
    port_range: tuple[int, int] | None = None,
) -> Host:
    """Describes one executor's host, or raises `ConfigError` if it could never run a worker."""
    family = family_of(bind_host)
    listener = socket.socket(family)
    try:
        ports.bind(listener, bind_host, ports.share(port_range, "nodes"))
        listener.listen()
    except ports.NoFreePort as error:
        listener.close()
        raise ConfigError(str(error)) from None
    except OSError as error:
        listener.close()
        raise ConfigError(
            f"Cannot listen on {bind_host}: {error}. "
            "Pass head_host= with an address of this machine."
        ) from None
    with listener:
        task = portable("host", "describe", (head_host, listener.getsockname()[1]))
        job = Job(f"ray-on-spark-probe-{uuid.uuid4().hex[:8]}", "Ray on Spark: sizing", task)
        facts = json.loads(run_short_job(spark, job, timeout, say))
    unreachable = facts.pop("unreachable")
    executor = Host(**facts)
    wanted = host.ray_version() or "?"
    if problem := unreachable or host.ray_problem(wanted, executor.ray_version, executor.python):
        raise ConfigError(problem)
    return executor


def run_short_job(spark: SparkJobs, job: Job, timeout: float, say: Callable[[str], None]) -> str:
    """Returns the job's result. If time runs out or the user interrupts, it cancels the job."""
    answer: Future[str] = Future()

    def submit() -> None:
        try:
            answer.set_result(spark.run(job))
        except Exception as error:
            answer.set_exception(error)

    thread = threading.Thread(target=submit, name="ray-on-spark probe", daemon=True)
    thread.start()
    try:
        if not wait([answer], min(_SECONDS_BEFORE_PROGRESS, timeout)).done:
            say("Waiting for Spark to run a short task that sizes its executors")
            if not wait([answer], max(0, timeout - _SECONDS_BEFORE_PROGRESS)).done:
                raise StartupError(
                    f"Spark ran no task within {timeout:g} s: it has no executor, or other jobs "
                    "hold every slot. Free a slot, or raise startup_timeout."
                )
    finally:
        if not answer.done():
            cancels = Cancels(spark)
            cancels.add(job.group_id, thread)
            cancels.send_until_ended(_SECONDS_TO_END_THE_JOB)
    thread.join()
    if isinstance(error := answer.exception(), UnsupportedSpark):
        raise ConfigError(str(error)) from None
    if error:
        raise _explain(str(error)) from error
    return answer.result()


def _explain(error: str) -> Exception:
    for line in error.splitlines():
        if "PYTHON_VERSION_MISMATCH" in line or "Python in worker has different version" in line:
            return ConfigError(
                f"The driver's and the executors' Python differ: {line[line.index('Python in') :]}"
            )
    told = "\n".join(line for line in error.splitlines() if not line.startswith("\t"))
    return StartupError(f"Spark could not run a Python task:\n{told[:2000]}")
