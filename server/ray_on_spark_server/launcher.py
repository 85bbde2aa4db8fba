"""Keeps Spark's jobs in step with the registry: one thread and one job group per queued node."""

from __future__ import annotations

import logging
import re
import threading
import time
from collections.abc import Callable

from .jobs import Job, SparkJobs
from .nodes import Cause, Ending, Node, State
from .registry import Registry
from .wire import ReportExit

# A node with a task is first asked to leave, so that it cleans up before its slot is reused.
_SECONDS_TO_LEAVE = 10.0
_SECONDS_TO_CLEAR = 6.0
_BUSY_TICK = 0.25
_QUIET_TICK = 1.0

_log = logging.getLogger("ray_on_spark.server")


class Launcher:
    def __init__(
        self,
        registry: Registry,
        spark: SparkJobs,
        job_for: Callable[[Node], Job],
        explain: Callable[[Node], Ending],
    ) -> None:
        """`explain` says why Ray removed a node, which Ray does not tell its provider."""
        self.registry = registry
        self._spark = spark
        self._job_for = job_for
        self._explain = explain
        self._wake = threading.Event()
        self._closed = False
        self._job_threads: list[threading.Thread] = []
        self._thread = threading.Thread(target=self._run, name="ray-on-spark launcher", daemon=True)
        self._thread.start()

    def create(self, group: str, count: int, request_id: str) -> list[tuple[str, str]]:
        created = self.registry.create(group, count, request_id)
        self._wake.set()
        return created

    def stop(self, node_id: str, ending: Ending) -> None:
        self.registry.stop(node_id, ending)
        self._wake.set()

    def terminate(self, node_id: str) -> None:
        node = self.registry.find(node_id)
        if node and node.state not in (State.STOPPING, State.ENDED):
            self.stop(node_id, self._explain(node))

    def report_exit(self, report: ReportExit) -> None:
        node = self.registry.find(report.node_id)
        if node is None or node.owner != report.attempt:
            return
        if report.cleared:
            self.registry.note_cleared(node.node_id)
        if report.log_problem:
            _log.warning("Worker %s: %s", node.node_id, report.log_problem)
        if report.cause is None:
            self.terminate(node.node_id)
        else:
            ending = Ending(report.cause, report.detail, report.exit_code, report.log_tail)
            self.stop(node.node_id, ending)

    def stop_all(self, at_once: bool = True) -> None:
        self.registry.refuse_new_nodes(at_once)
        for node in self.registry.nodes():
            self.stop(node.node_id, Ending(Cause.CLOSED))

    def close(self) -> None:
        """Returns when every job has ended, or Spark has had ample time to end them."""
        self.stop_all()
        if not self.registry.wait_for(self.registry.is_empty, 3 * _SECONDS_TO_LEAVE):
            left = ", ".join(node.spark_job_group_id for node in self.registry.nodes())
            _log.warning("Spark has not ended these job groups: %s", left)
        self._wait_for_remains()
        self._closed = True
        self._wake.set()
        deadline = time.monotonic() + 2
        for thread in (self._thread, *self._job_threads):
            thread.join(max(0, deadline - time.monotonic()))

    def _wait_for_remains(self) -> None:
        """A cancelled job ends at once, and its node only some moments later."""
        since = time.monotonic() - _SECONDS_TO_CLEAR

        def cleared() -> bool:
            recent = (node for node in self.registry.history() if node.state_since > since)
            return all(node.cleared or not node.may_boot for node in recent)

        self.registry.wait_for(cleared, _SECONDS_TO_CLEAR)

    def _run(self) -> None:
        while not self._closed:
            self._wake.clear()
            self._job_threads = [thread for thread in self._job_threads if thread.is_alive()]
            for node in self.registry.release():
                self._submit(node)
            stopping = self.registry.nodes(State.STOPPING)
            for node in stopping:
                if not node.attempts or time.monotonic() - node.state_since > _SECONDS_TO_LEAVE:
                    self._cancel(node)
            self._wake.wait(_BUSY_TICK if stopping else _QUIET_TICK)

    def _submit(self, node: Node) -> None:
        # A plain thread inherits none of the user's job group, tags or pool.
        thread = threading.Thread(
            target=self._run_job, args=(node,), name=f"ray-on-spark {node.node_id}", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:
            self.registry.job_ended(node.node_id, Ending(Cause.LAUNCH_FAILED, str(error)))
        else:
            self._job_threads.append(thread)

    def _cancel(self, node: Node) -> None:
        # Repeated until the job's thread ends: Spark forgets a cancel that precedes the job.
        try:
            self._spark.cancel(node.spark_job_group_id)
        except Exception:
            _log.debug("Could not cancel %s", node.spark_job_group_id, exc_info=True)

    def _run_job(self, node: Node) -> None:
        try:
            problem = self._spark.run(self._job_for(node))
            if problem.startswith("{"):  # the report that the task could not post
                self.report_exit(ReportExit.model_validate_json(problem))
                problem = ""
            ending = Ending(Cause.LAUNCH_FAILED, problem or "Its Spark task ended without a word.")
        except Exception as error:
            ending = self._read_job_error(error)
        self.registry.job_ended(node.node_id, ending)
        self._wake.set()

    def _read_job_error(self, error: Exception) -> Ending:
        if self._spark.is_stopped():
            return Ending(Cause.CLOSED, "Spark has stopped.")
        text = str(error)
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith("\t")]
        detail = "\n".join(lines)[:2000]
        if re.search(r"SPARK_JOB_CANCELLED|Job \d+ cancelled|OPERATION_CANCELED", text):
            return Ending(Cause.CANCELLED)
        if "ExecutorLostFailure" in text:
            return Ending(Cause.EXECUTOR_LOST, detail)
        if "Python worker exited unexpectedly" in text:
            return Ending(Cause.TASK_KILLED, detail)
        return Ending(Cause.LAUNCH_FAILED, detail)
