"""Resolves the two deadlocks in which one engine holds every slot while it waits for the other.

- Spark's tasks hold the slots and wait for Ray, which needs a slot for a worker or to recompute
  lost blocks. `requeue` sends those tasks back to Spark's queue.
- Ray's workers hold the slots, and their actors wait for rows from Spark. `borrow` parks a worker,
  so that Spark gets its slots.

Both kill a Spark task in a way for which Spark counts no failure. Spark Connect does not allow
that, and a fork of Spark may not. There, a query that keeps the slots from Ray has to fail.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Iterable

from ray_on_spark.data import placement
from ray_on_spark.driver.runtime import Runtime
from ray_on_spark.errors import TransferError
from ray_on_spark.reporting.status import NodeStatus
from ray_on_spark_server.spark.jobs import is_connect
from ray_on_spark_server.spark.jvm import TaskSets

_REQUEUED = "it waited for Ray, which needs its slot first. Spark will run it again"
_BORROWED = "its Ray worker waits for rows from Spark, and lends it this slot"
# Ranks in Spark's queue. The lowest goes first, and all go before a worker that is unparking.
_BORROWERS_RANK, _WORKERS_RANK, _RECOMPUTATIONS_RANK = -3, -4, -5
_SECONDS_BETWEEN_CHECKS = 0.25
_SECONDS_FOR_A_ROUND = 10.0  # Spark takes up to 4 s to end a Python task
# Doubled after each round in which the slots that were given up were of no use.
_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 1.0, 30.0
SECONDS_TO_SUSPECT_A_DEADLOCK = 30  # where tasks cannot be requeued
_SECONDS_FOR_WORK_TO_START = 3.0
_NO_SLOT_FOR_A_WORKER = (
    "This query needs a Ray worker, and its tasks keep the slots that the worker waits for. This "
    "Spark can free them only by failing it. Run the query again, or keep min_workers=1."
)


class DeadlockResolver:
    """Decides which of a cluster's Spark tasks give up their slots, and when.

    It requeues tasks in rounds. A round begins with the first requeued task, and ends when Ray's
    jobs have their slots or after a time limit. Until then, the stages of the requeued tasks are
    held back from taking slots.
    """

    def __init__(self, cluster: Runtime) -> None:
        self.recomputations: set[str] = set()  # the job groups of those that are running
        self.recomputed_at = float("-inf")  # when a recomputation last began or offered a block
        self._cluster = cluster
        self._delay = _FIRST_DELAY_SECONDS
        self._checked_at = float("-inf")
        self._is_without_a_worker = False
        self._held: set[int] = set()  # the stages that this round holds back
        self._round = contextlib.ExitStack()
        self._lock = threading.Lock()

    def can_move_tasks(self) -> bool:
        """Whether this Spark lets a slot be taken from one task and given to another."""
        return not is_connect(self._cluster.spark) and self._task_sets.can_move_tasks()

    def seconds_before_requeue(self) -> float:
        """How long a Spark task may wait for Ray. During a round, all waiting tasks go at once."""
        return 0 if self._held else self._delay

    def must_fail(self, waiting_since: float) -> bool:
        """Whether a waiting task seems to block a recomputation, and cannot be requeued."""
        silence = time.monotonic() - max(waiting_since, self.recomputed_at)
        is_stuck = bool(self.recomputations) and silence > SECONDS_TO_SUSPECT_A_DEADLOCK
        return is_stuck and not self.can_move_tasks()

    def requeue(self, attempt_id: int, stage_id: int) -> bool:
        """Requeues the task if a worker or a recomputation waits for a slot. True if it did."""
        if not self.can_move_tasks():
            if not is_connect(self._cluster.spark):
                self._resolve_without_requeueing()
            return False
        with self._lock:
            if not self._held:
                if time.monotonic() - self._checked_at < _SECONDS_BETWEEN_CHECKS:
                    return False
                if not self._put_rays_jobs_first():
                    return False
                threading.Thread(
                    target=self._end_round, name="ray-on-spark slots", daemon=True
                ).start()
            if stage_id not in self._held:
                # Otherwise it retakes each slot at once, and a worker that needs several starves.
                self._held.add(stage_id)
                self._round.enter_context(self._task_sets.held_back(stage_id))
            return self._task_sets.requeue_task(attempt_id, _REQUEUED)

    def _resolve_without_requeueing(self) -> None:
        """Lets parked workers use the cores of waiting tasks. Raises if no worker can start."""
        if time.monotonic() - self._checked_at >= _SECONDS_BETWEEN_CHECKS:
            self._checked_at = time.monotonic()
            self._cluster.work_without_slots(_SECONDS_FOR_WORK_TO_START)
            self._is_without_a_worker = self._has_no_slot_for_a_first_worker()
        if self._is_without_a_worker:
            raise TransferError(_NO_SLOT_FOR_A_WORKER)

    def _has_no_slot_for_a_first_worker(self) -> bool:
        status = self._cluster.last_status()
        if placement.nodes_with_cpus(status) or placement.spark_can_grow(
            status, self._cluster.plan
        ):
            return False
        waits = (it.age_seconds for it in status.nodes if it.state in ("held", "queued"))
        return not status.slots.free and max(waits, default=0) > SECONDS_TO_SUSPECT_A_DEADLOCK

    def _put_rays_jobs_first(self) -> bool:
        """Moves workers and recomputations up Spark's queue. True if any waits for a slot."""
        self._checked_at = time.monotonic()
        ranks = dict.fromkeys(self._cluster.job_groups_without_slots(), _WORKERS_RANK)
        ranks |= dict.fromkeys(set(self.recomputations), _RECOMPUTATIONS_RANK)
        return bool(ranks and self._task_sets.rank_stages(lambda group: ranks.get(group or "")))

    def _end_round(self) -> None:
        deadline, is_wanted = time.monotonic() + _SECONDS_FOR_A_ROUND, True
        with contextlib.suppress(Exception):  # Spark has stopped
            while is_wanted and time.monotonic() < deadline:
                time.sleep(_SECONDS_BETWEEN_CHECKS)
                is_wanted = self._put_rays_jobs_first()
        with self._lock, self._round:
            self._held.clear()
            doubled = min(2 * self._delay, _LONGEST_DELAY_SECONDS)
            self._delay = doubled if is_wanted else _FIRST_DELAY_SECONDS

    def borrow(self, workers: Iterable[NodeStatus]) -> bool:
        """Gives Spark's waiting stages the slots of one of these workers. False if none can park.

        The worker parks, and its actors keep running.
        """
        status = self._cluster.last_status()
        lender = next((it for it in workers if it.can_park and not it.parked), None)
        if lender is None or not status.lend_to_spark or not self.can_move_tasks():
            return False
        of_workers = {it.spark_job_group_id for it in status.nodes} - {None}

        def rank_of(group: str | None) -> int | None:
            if group in self.recomputations:
                return _RECOMPUTATIONS_RANK
            return None if group in of_workers else _BORROWERS_RANK

        if self._task_sets.rank_stages(rank_of):
            for attempt_id in self._task_sets.running_tasks(lender.spark_job_group_id or ""):
                self._task_sets.requeue_task(attempt_id, _BORROWED)
        return True

    @functools.cached_property
    def _task_sets(self) -> TaskSets:
        return TaskSets(self._cluster.spark.sparkContext)
