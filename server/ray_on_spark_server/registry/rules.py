"""The judgements that the registry makes about nodes, as pure functions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence

from ..nodes import GUESSES, Cause, Ending, ExecutorName, Node, Slot, State
from .bounds import Bounds, fit_on_one_executor


def may_start_on(
    executor: ExecutorName | None,
    node: Node,
    live: Iterable[Node],
    bounds: Bounds,
    with_extra_cores: Container[str],
) -> bool:
    """Whether a node that has not booted can use a task on that executor.

    Spark's slots limit an executor's workers only while all of them hold real slots. If one is
    parked, or the executor's id is among those `with_extra_cores`, the room is checked here.
    """
    if node.executor:
        return executor == node.executor or node.job.claim.tasks == 1
    there = [it for it in live if it.executor and it.executor == executor]
    has_extra_cores = executor is not None and executor[1] in with_extra_cores
    has_real_slots = not has_extra_cores and all(it.slot is Slot.HOLDING for it in there)
    return (
        has_real_slots
        or not there
        or fit_on_one_executor(bounds.groups[it.group].footprint for it in (node, *there))
    )


def next_to_boot(starting: Sequence[Node]) -> Iterator[Node]:
    """A host with N cores boots 2 N nodes at a time, since more would time each other out."""
    booting = Counter(node.host for node in starting if node.may_boot)
    for node in starting:
        has_its_slots = len(node.attempts) >= node.job.claim.tasks
        if not node.may_boot and has_its_slots and booting[node.host] < 2 * node.host_cores:
            booting[node.host] += 1
            yield node


def guess_why_ray_removed(node: Node, listed: Sequence[Node], bounds: Bounds) -> Cause:
    if sum(it.group == node.group for it in listed) > bounds.groups[node.group].max_nodes:
        return Cause.GROUP_MAXIMUM
    if bounds.max_nodes is not None and len(listed) > bounds.max_nodes:
        return Cause.CLUSTER_MAXIMUM
    return Cause.OUTDATED if node.ray_node_id else Cause.NO_DEMAND


def own_report_prevails(node: Node, reported: Ending) -> bool:
    """A node's report of its failure replaces a guess, or a failure that was seen from outside."""
    assert node.ending
    if node.job.cancelled and reported.cause is Cause.TASK_KILLED:
        return False  # the loop killed that task itself
    is_secondhand = node.ending.cause in GUESSES or (node.failed and not node.ending.log_tail)
    return reported.failed and (node.unexplained or is_secondhand)


def has_finished_stopping(node: Node) -> bool:
    if node.state is not State.STOPPING or node.has_job:
        return False
    if node.unexplained or node.awaits_diagnosis:
        return False
    # A parked node has no job whose end would show that it has gone, so it must report that.
    return node.slot is Slot.HOLDING or node.cleared
