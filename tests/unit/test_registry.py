"""Single rules of the registry. The simulation puts it through whole histories."""

import pytest

from ray_on_spark_server.nodes import Cause, Claim, Ending, Reason, State
from ray_on_spark_server.registry.bounds import Bounds, GroupLimits, Refused
from ray_on_spark_server.registry.registry import Registry
from ray_on_spark_server.wire import CheckIn, ReportExit


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def registry_of(max_nodes, cap=None, tasks=1, **options):
    return Registry("id", Bounds({"worker": GroupLimits(max_nodes, tasks=tasks)}, cap), **options)


def check_in(registry, node_id, attempt="first", host="host", ready=False):
    call = CheckIn(
        node_id=node_id,
        attempt=attempt,
        host=host,
        host_cores=2,
        wakeup_port=1,
        ray_node_id="ray-id" if ready else None,
    )
    return registry.check_in(call, "127.0.0.1").action


def report(registry, node_id, cause):
    exit_report = ReportExit(node_id=node_id, attempt="first", cause=cause, log_tail="its log")
    registry.report_exit(exit_report)


def queue(registry, count=1):
    created = registry.create("worker", count, str(len(registry.nodes()) + len(registry.history())))
    return [registry.queue(node_id).node_id for node_id, _ in created]


def running(registry):
    (node_id,) = queue(registry)
    check_in(registry, node_id)
    check_in(registry, node_id, ready=True)
    return node_id


def test_history_evicts_the_oldest_and_keeps_the_newest():
    registry = registry_of(9, history_limit=2)
    for node_id in queue(registry, 3):
        check_in(registry, node_id, host="the same host")
        registry.job_ended(node_id, Ending(Cause.CRASHED))
    assert [node.node_id for node in registry.history()] == ["worker-2", "worker-3"]


def test_a_removal_on_purpose_is_no_failure_however_its_job_ends():
    registry = registry_of(1)
    (node_id,) = queue(registry)
    registry.stop(node_id, Ending(Cause.IDLE))
    registry.job_ended(node_id, Ending(Cause.TASK_KILLED))
    assert registry.find(node_id).ending == Ending(Cause.IDLE)
    assert check_in(registry, node_id) == "stop"


@pytest.mark.parametrize(
    ("first", "stands"),
    [
        (Cause.NO_DEMAND, Cause.LAUNCH_FAILED),
        (Cause.OUTDATED, Cause.LAUNCH_FAILED),
        (Cause.CRASHED, Cause.LAUNCH_FAILED),
        (Cause.ASKED_FOR, Cause.ASKED_FOR),
        (Cause.CLOSED, Cause.CLOSED),
    ],
)
def test_a_nodes_own_report_of_its_failure_corrects_a_guess_but_no_order(first, stands):
    registry = registry_of(1)
    (node_id,) = queue(registry)
    check_in(registry, node_id)
    registry.stop(node_id, Ending(first))
    report(registry, node_id, Cause.LAUNCH_FAILED)
    registry.job_ended(node_id, Ending(Cause.TASK_KILLED))
    assert registry.find(node_id).ending.cause is stands


def test_a_node_that_ray_removes_is_neither_stopped_nor_ended_until_it_is_explained():
    registry = registry_of(2)
    stays, leaves = running(registry), running(registry)
    for node_id in (stays, leaves):
        registry.remove(node_id)
    registry.job_ended(leaves, Ending(Cause.LAUNCH_FAILED))
    assert (check_in(registry, stays), registry.find(leaves).state) == ("wait", State.STOPPING)
    for node_id in (stays, leaves):
        registry.explain(node_id, Ending(Cause.IDLE))
    assert check_in(registry, stays) == "stop"
    assert [(it.node_id, it.ending.cause) for it in registry.history()] == [(leaves, Cause.IDLE)]


@pytest.mark.parametrize(
    ("maximum", "cap", "guess"),
    [(2, None, "no longer needed"), (1, None, "group maximum"), (2, 1, "cluster maximum")],
)
def test_why_ray_removed_a_node_without_a_raylet_is_inferred_at_once(maximum, cap, guess):
    registry = registry_of(2, cap)
    registry.create("worker", 2, "request")
    registry.resize("worker", None, maximum, force=False)
    registry.remove("worker-2")
    assert [it.ending.cause for it in registry.history()] == [guess]


def test_boots_on_a_host_are_bounded_by_its_cores():
    registry = registry_of(9)
    *here, elsewhere = queue(registry, 6)
    assert [check_in(registry, node_id) for node_id in here] == ["run"] * 4 + ["wait"]
    assert check_in(registry, elsewhere, host="other") == "run"
    check_in(registry, here[0], ready=True)
    assert check_in(registry, here[4]) == "run"


def test_a_wide_node_boots_once_it_has_all_its_tasks_and_only_the_first_runs_it():
    registry = registry_of(1, tasks=2)
    (node_id,) = queue(registry)
    assert [check_in(registry, node_id, it) for it in "abca"] == ["wait", "wait", "wait", "run"]


@pytest.mark.parametrize("is_removed_first", [False, True])
def test_launches_back_off_after_repeated_failures(is_removed_first):
    clock = Clock()
    registry = registry_of(1, clock=clock)
    waits = []
    for _ in range(8):
        waits.append(max(0, registry.snapshot().backoff_until["worker"] - clock.now))
        (node_id,) = queue(registry)
        clock.now += waits[-1]
        check_in(registry, node_id)
        if is_removed_first:  # by Ray, before the node's own report comes
            registry.remove(node_id)
        report(registry, node_id, Cause.LAUNCH_FAILED)
        registry.job_ended(node_id, Ending(Cause.LAUNCH_FAILED))
    assert waits == [0, 0, 2, 4, 8, 16, 32, 60]


def test_a_create_above_the_maximum_creates_nothing():
    registry = registry_of(2)
    with pytest.raises(Refused, match="3 more would pass its maximum of 2"):
        registry.create("worker", 3, "request")
    assert registry.nodes() == []


def test_a_resize_that_is_refused_changes_nothing():
    registry = registry_of(2, cap=2)
    before = registry.snapshot()
    with pytest.raises(Refused, match="above the cluster's max_workers=2"):
        registry.resize(None, 3, 3, force=False)
    assert registry.snapshot() == before


@pytest.mark.parametrize(("nodes", "seconds"), [(2, 5), (8, 8), (30, 30), (900, 30), (1200, 40)])
def test_nodes_with_nothing_to_report_check_in_less_often(nodes, seconds):
    registry = registry_of(nodes)
    node_id = running(registry)
    queue(registry, nodes - 1)
    call = CheckIn(
        node_id=node_id, attempt="first", host="host", host_cores=2, wakeup_port=1, ray_node_id="id"
    )
    reply = registry.check_in(call, "127.0.0.1")
    assert max(reply.interval, reply.idle_interval) == seconds


@pytest.mark.parametrize(("executor", "misses"), [(None, 30), (("host", "1"), 0)])
def test_a_task_that_could_go_anywhere_may_miss_its_executor_without_failing(executor, misses):
    registry = registry_of(1)
    node_id = running(registry)
    registry.leave(node_id, Reason.IDLE)
    registry.cordon_answered(node_id, registry.find(node_id).sharing.cordon_order, None, "", False)
    call = {"node_id": node_id, "host": "host", "host_cores": 2, "wakeup_port": 1}
    registry.check_in(CheckIn(**call, attempt="first", slot_socket="it"), "127.0.0.1")
    for attempt in range(30):
        registry.job_ended(node_id, Ending(Cause.LAUNCH_FAILED))
        epoch = registry.reclaim(node_id, Claim(executor=executor)).epoch
        elsewhere = CheckIn(**call, attempt=str(attempt), epoch=epoch)
        assert registry.check_in(elsewhere, "127.0.0.1").action == "stop"
    sharing = registry.find(node_id).sharing
    assert (sharing.misses, sharing.failed_claims) == (misses, ())
