import contextlib
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ray_on_spark_server.nodes import LISTED, Cause, Ending, GroupLimits, State
from ray_on_spark_server.registry import Refused, Registry
from ray_on_spark_server.wire import CheckIn

LIMITS = {"narrow": GroupLimits(3), "wide": GroupLimits(2, slots=2, tasks=2)}
ENDINGS = st.sampled_from([Ending(Cause.IDLE), Ending(Cause.CRASHED), Ending(Cause.LENT)])


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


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


def queue(registry, count=1):
    created = registry.create("worker", count, str(len(registry.nodes()) + len(registry.history())))
    registry.release()
    return [node_id for node_id, _ in created]


class RegistryWithSpark(RuleBasedStateMachine):
    """Spark is modelled as the set of jobs that were submitted and have not ended."""

    def __init__(self):
        super().__init__()
        self.clock = Clock()
        self.registry = Registry("id", LIMITS, clock=self.clock, history_limit=3)
        self.known, self.jobs, self.submitted, self.runners = [], set(), Counter(), {}

    def pick(self, number):
        return self.known[-1 - number % len(self.known)]

    @rule(group=st.sampled_from(list(LIMITS)), count=st.integers(1, 3), request=st.integers(0, 30))
    def create(self, group, count, request):
        with contextlib.suppress(Refused):
            self.known += [
                node_id for node_id, _ in self.registry.create(group, count, str(request))
            ]

    @rule(seconds=st.sampled_from([0, 100]), lending=st.sampled_from([False, False, True]))
    def release(self, seconds, lending):
        self.clock.now += seconds
        self.registry.set_lending(lending)
        released = [node.node_id for node in self.registry.release()]
        self.jobs.update(released)
        self.submitted.update(released)

    @precondition(lambda self: self.known)
    @rule(number=st.integers(0, 3), attempt=st.sampled_from("abc"), ready=st.booleans())
    def task_checks_in(self, number, attempt, ready):
        node_id = self.pick(number)
        if check_in(self.registry, node_id, attempt, ready=ready) == "run":
            assert node_id in self.jobs
            assert self.runners.setdefault(node_id, attempt) == attempt, "a node started twice"

    @precondition(lambda self: self.known)
    @rule(number=st.integers(0, 5), ending=ENDINGS, how=st.sampled_from(["stop", "drain"]))
    def remove(self, number, ending, how):
        getattr(self.registry, how)(self.pick(number), ending)

    @precondition(lambda self: self.jobs)
    @rule(number=st.integers(0, 5), ending=ENDINGS)
    def job_ends(self, number, ending):
        node_id = sorted(self.jobs)[number % len(self.jobs)]
        self.jobs.remove(node_id)
        self.registry.job_ended(node_id, ending)

    @invariant()
    def no_group_exceeds_its_maximum(self):
        for group, limits in LIMITS.items():
            assert len(self.registry.nodes(*LISTED, group=group)) <= limits.max_nodes

    @invariant()
    def each_job_has_a_live_node_and_each_node_one_job(self):
        assert self.jobs == {it.node_id for it in self.registry.nodes() if it.state != State.HELD}
        assert max(self.submitted.values(), default=1) == 1


TestRegistryWithSpark = RegistryWithSpark.TestCase
TestRegistryWithSpark.settings = settings(max_examples=60, stateful_step_count=40)


def test_history_evicts_the_oldest_and_keeps_the_newest():
    registry = Registry("id", {"worker": GroupLimits(9)}, history_limit=2)
    for node_id in queue(registry, 3):
        check_in(registry, node_id, host="the same host")
        registry.job_ended(node_id, Ending(Cause.CRASHED))
    assert [node.node_id for node in registry.history()] == ["worker-2", "worker-3"]


def test_a_removal_on_purpose_is_no_failure_however_its_job_ends():
    registry = Registry("id", {"worker": GroupLimits(1)})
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
    registry = Registry("id", {"worker": GroupLimits(1)})
    (node_id,) = queue(registry)
    check_in(registry, node_id)
    registry.stop(node_id, Ending(first))
    registry.stop(node_id, Ending(Cause.LAUNCH_FAILED, log_tail="the agent's traceback"))
    registry.job_ended(node_id, Ending(Cause.TASK_KILLED))
    assert registry.find(node_id).ending.cause is stands


def test_boots_on_a_host_are_bounded_by_its_cores():
    registry = Registry("id", {"worker": GroupLimits(9)})
    *here, elsewhere = queue(registry, 5)
    assert [check_in(registry, node_id) for node_id in here] == ["run", "run", "run", "wait"]
    assert check_in(registry, elsewhere, host="other") == "run"
    check_in(registry, here[0], ready=True)
    assert check_in(registry, here[3]) == "run"


@pytest.mark.parametrize("is_removed_first", [False, True])
def test_launches_back_off_after_repeated_failures(is_removed_first):
    clock = Clock()
    registry = Registry("id", {"worker": GroupLimits(1)}, clock=clock)
    waits = []
    for _ in range(8):
        (node_id,), began = queue(registry), clock.now
        while registry.find(node_id).state is State.HELD:
            clock.now += 1
            registry.release()
        waits.append(clock.now - began)
        if is_removed_first:  # by Ray, before the node's own report comes
            registry.stop(node_id, Ending(Cause.NO_DEMAND))
            registry.stop(node_id, Ending(Cause.LAUNCH_FAILED, log_tail="a traceback"))
        registry.job_ended(node_id, Ending(Cause.LAUNCH_FAILED))
    assert waits == [0, 0, 2, 4, 8, 16, 32, 60]


def test_a_create_above_the_maximum_creates_nothing():
    registry = Registry("id", {"worker": GroupLimits(2)})
    with pytest.raises(Refused, match="3 more would pass its maximum of 2"):
        registry.create("worker", 3, "request")
    assert registry.nodes() == []
