"""The one record of worker nodes and their bounds. It starts no thread and calls neither engine."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable

from ..nodes import (
    ALL_JOBS_CANCELLED,
    GUESSES,
    JOINED,
    LISTED,
    Cause,
    Claim,
    DrainRequest,
    Ending,
    Node,
    Slot,
    State,
    WakeupAddress,
)
from ..wire import ReportExit
from .backoff import Backoff
from .bounds import Bounds, GroupLimits, Refused, Resize
from .check_ins import CheckIns
from .snapshot import Snapshot
from .timings import RegistryTimings

HISTORY_LIMIT = 200
_REMEMBERED_REQUESTS = 1000

_log = logging.getLogger("ray_on_spark.server")


class Registry(CheckIns):
    """A call about a node that it no longer fits, because the node has moved on, does nothing."""

    def __init__(
        self,
        cluster_id: str,
        bounds: Bounds,
        *,
        wake_task: Callable[[WakeupAddress], None] = lambda address: None,
        wake_loop: Callable[[], object] = lambda: None,
        on_change: Callable[[Node], None] = lambda node: None,
        on_handover: Callable[[Node, Node], None] = lambda before, node: None,
        needs_diagnosis: Callable[[Node, Ending], bool] = lambda node, ending: False,
        clock: Callable[[], float] = time.monotonic,
        timings: Callable[[], RegistryTimings] = RegistryTimings,
        history_limit: int = HISTORY_LIMIT,
    ) -> None:
        """The callbacks are called under the lock, and must not block."""
        super().__init__(
            cluster_id, on_change, on_handover, wake_task, wake_loop, clock, history_limit
        )
        self._bounds = bounds
        self._timings = timings
        self._needs_diagnosis = needs_diagnosis
        self._requests: OrderedDict[str, list[str]] = OrderedDict()
        self._resizes: tuple[Resize, ...] = ()
        self._backoff = {group: Backoff(timings) for group in bounds.groups}
        self._closed = self._at_once = False

    def snapshot(self) -> Snapshot:
        with self._changed:
            return Snapshot(
                tuple(self._live.values()),
                tuple(self._history.values()),
                self._bounds,
                self._resizes,
                {group: backoff.until for group, backoff in self._backoff.items()},
            )

    # Wishes, of the user and of Ray's autoscaler

    def resize(
        self, group: str | None, minimum: int | None, maximum: int | None, force: bool
    ) -> tuple[str, GroupLimits]:
        with self._changed:
            group = self._bounds.name_of(group)
            self._bounds = self._bounds.resized(group, minimum, maximum)
            limits = self._bounds.groups[group]
            self._resizes += (Resize(group, limits.max_nodes, force, self._clock()),)
            self._wake_loop()
            return group, limits

    def create(self, group: str, count: int, request_id: str) -> list[tuple[str, str]]:
        """All or nothing: Ray would wait ten minutes for the rest of a partial grant."""
        with self._changed:
            if request_id not in self._requests:
                self._check_room(group, count)
                now = self._clock()
                self._requests[request_id] = [self._add(group, now) for _ in range(count)]
                if len(self._requests) > _REMEMBERED_REQUESTS:
                    self._requests.popitem(last=False)
                self._wake_loop()
            return [(name, self._job_prefix + name) for name in self._requests[request_id]]

    def remove(self, node_id: str) -> None:
        """Ray is done with the node. If it had a raylet, only Ray can say why.

        The node is not told to stop until then: Ray would have our SIGTERM for the cause.
        """
        with self._changed:
            if (node := self._live.get(node_id)) and node.state is not State.STOPPING:
                ending = node.ending or Ending(self._guess_why_removed(node))
                self._begin_stopping(node.but(unexplained=node.may_boot), ending)

    def stop_all(self, at_once: bool) -> None:
        """And refuse new nodes. With `at_once`, those that stop do not tell the head."""
        with self._changed:
            self._closed, self._at_once = True, at_once
            for node_id in list(self._live):
                self.stop(node_id, Ending(Cause.CLOSED))

    # Facts, from the tasks and the engines

    def report_exit(self, report: ReportExit) -> None:
        """What a node says of its own failure overrules a guess, and what others could see."""
        with self._changed:
            node = self.find(report.node_id)
            if node is None or node.owner != report.attempt:
                return
            if report.cleared:
                node = self._update(node, cleared=True)
                self._changed.notify_all()
            if report.cause is None:
                self.remove(node.node_id)
            else:
                ending = Ending(report.cause, report.detail, report.exit_code, report.log_tail)
                if node.state is not State.STOPPING:
                    self.stop(node.node_id, ending)
                elif _is_open_to_correction(node, ending):
                    self._settle(node, ending)
            self._end_if_done(node.node_id)
        if report.log_problem:
            _log.warning("Worker %s: %s", report.node_id, report.log_problem)

    def job_ended(self, node_id: str, ending: Ending) -> None:
        with self._changed:
            if (node := self._live.get(node_id)) is None:
                return
            is_current = node.job_epoch == node.epoch
            node = self._update(node, job_epoch=None)
            if ending.cause in (Cause.LAUNCH_FAILED, Cause.TASK_KILLED) or (
                ending == ALL_JOBS_CANCELLED
            ):
                if is_current and not self._outlives_job(node, ending):
                    self.stop(node_id, ending)
            elif is_current or not node.job_cancelled:
                self.stop(node_id, ending)
            self._end_if_done(node_id)
            self._wake_loop()

    def drain_answered(self, node_id: str, only_if_idle: bool, accepted: bool) -> None:
        with self._changed:
            node = self._live.get(node_id)
            request = node and node.drain_request
            if node and request and request.only_if_idle == only_if_idle:
                node = self._update(node, drained=node.drained or accepted)
                if accepted and node.state is State.RUNNING:
                    self._move(
                        node, State.DRAINING, ending=Ending(request.cause), drain_request=None
                    )
                elif node.state in JOINED:
                    self._update(node, drain_request=None)

    # Decisions, of the loop

    def resizes_applied(self, count: int) -> None:
        with self._changed:
            self._resizes = self._resizes[count:]
            self._wake_loop()
            self._changed.notify_all()

    def hold(self, node_id: str, why: str) -> None:
        with self._changed:
            if (node := self._live.get(node_id)) and node.state is State.HELD:
                self._update(node, held_because=why)

    def queue(self, node_id: str, claim: Claim | None = None) -> Node | None:
        """The node, if its Spark job is now to be submitted."""
        with self._changed:
            if (node := self._live.get(node_id)) and node.state is State.HELD and not node.has_job:
                job = self._new_job(node, claim or Claim(self._bounds.groups[node.group].tasks))
                return self._move(node, State.QUEUED, held_because="", **job)
            return None

    def drain(self, node_id: str, cause: Cause, only_if_idle: bool) -> Node | None:
        """The node, if its raylet is now to be asked. Only with `only_if_idle` may it refuse."""
        with self._changed:
            node = self._live.get(node_id)
            if node is None or node.state not in ((State.RUNNING,) if only_if_idle else JOINED):
                return None
            request = DrainRequest(cause, only_if_idle, self._clock())
            if only_if_idle or node.state is State.DRAINING:
                return self._update(node, drain_request=request)
            return self._move(node, State.DRAINING, ending=Ending(cause), drain_request=request)

    def stop(self, node_id: str, ending: Ending) -> None:
        """The first cause stands. That of a drain does not: Ray accepts one of a dead node too."""
        with self._changed:
            if (node := self._live.get(node_id)) and node.state is not State.STOPPING:
                self._begin_stopping(node, ending)

    def explain(self, node_id: str, ending: Ending) -> None:
        with self._changed:
            if (node := self._live.get(node_id)) and node.unexplained:
                self._settle(node, ending)

    def conclude(self, node_id: str, ending: Ending) -> None:
        with self._changed:
            if (node := self._live.get(node_id)) and node.awaits_diagnosis:
                self._update(node, ending=ending, awaits_diagnosis=False)
                self._end_if_done(node_id)
                self._changed.notify_all()

    def give_up(self, node_id: str) -> None:
        """Ends a node that is stopping, without waiting any longer for its job or its word."""
        with self._changed:
            if (node := self._live.get(node_id)) and node.state is State.STOPPING:
                self._move(node, State.ENDED)

    def note_job_cancelled(self, node_id: str) -> None:
        with self._changed:
            if node := self._live.get(node_id):
                self._update(node, job_cancelled=True)

    # Under the lock

    def _check_room(self, group: str, count: int) -> None:
        groups = self._bounds.groups
        if self._closed:
            raise Refused("The cluster is closing.")
        if group not in groups:
            raise Refused(f"No worker group {group!r}. The groups: {', '.join(groups)}.")
        listed, maximum = len(self.nodes(*LISTED, group=group)), groups[group].max_nodes
        if listed + count > maximum:
            raise Refused(
                f"Group {group!r} has {listed} nodes; {count} more would pass its maximum of "
                f"{maximum}."
            )

    def _guess_why_removed(self, node: Node) -> Cause:
        listed, bounds = self.nodes(*LISTED), self._bounds
        if sum(it.group == node.group for it in listed) > bounds.groups[node.group].max_nodes:
            return Cause.GROUP_MAXIMUM
        if bounds.max_nodes is not None and len(listed) > bounds.max_nodes:
            return Cause.CLUSTER_MAXIMUM
        return Cause.OUTDATED if node.ray_node_id else Cause.NO_DEMAND

    def _outlives_job(self, node: Node, ending: Ending) -> bool:
        """Arranges for another job, if the node can wait for one."""
        if node.state is State.STOPPING:
            return False
        if node.slot_socket:
            self._lost_slots(node, "" if ending == ALL_JOBS_CANCELLED else ending.detail)
        elif ending == ALL_JOBS_CANCELLED and not node.may_boot:
            self._withdraw(node)
        else:
            return False
        return True

    def _begin_stopping(self, node: Node, ending: Ending) -> None:
        was_booting = node.state is State.STARTING and node.may_boot
        self._count_failure(node, ending)
        is_over = node.state is State.HELD and not node.has_job
        node = node.but(awaits_diagnosis=self._needs_diagnosis(node, ending))
        self._move(node, State.ENDED if is_over else State.STOPPING, ending=ending)
        if not node.unexplained:
            self._wake_tasks(node)
        if was_booting:
            self._admit()

    def _settle(self, node: Node, ending: Ending) -> None:
        self._count_failure(node, ending)
        diagnosis = self._needs_diagnosis(node, ending)
        self._update(node, ending=ending, unexplained=False, awaits_diagnosis=diagnosis)
        self._end_if_done(node.node_id)
        self._wake_tasks(node)

    def _count_failure(self, node: Node, ending: Ending) -> None:
        if ending.failed and not node.failed:
            self._backoff[node.group].failed(self._clock(), node.created_at)

    def _end_if_done(self, node_id: str) -> None:
        """A parked node has no job whose end would show that it has gone, so it must say so."""
        node = self._live.get(node_id)
        if node is None or node.state is not State.STOPPING or node.has_job or node.unexplained:
            return
        if not node.awaits_diagnosis and (node.slot is Slot.HOLDING or node.cleared):
            self._move(node, State.ENDED)


def _is_open_to_correction(node: Node, own_account: Ending) -> bool:
    assert node.ending
    if node.job_cancelled and own_account.cause is Cause.TASK_KILLED:
        return False  # by us
    is_hearsay = node.ending.cause in GUESSES or (node.failed and not node.ending.log_tail)
    return own_account.failed and (node.unexplained or is_hearsay)
