"""Hundreds of histories, and proof that they catch the faults that the loop is built against."""

import itertools
from collections import Counter

import pytest

from ray_on_spark.control import policies
from ray_on_spark.control.policies import admission, deadlines, sharing
from ray_on_spark.control.policies.shares import Shares
from ray_on_spark_server.nodes import Cause
from ray_on_spark_server.registry import rules
from ray_on_spark_server.registry.registry import Registry
from tests.simulation.histories import STATES, first_failure, history_from
from tests.simulation.world import NODE_FAULTS, OUTAGES, World

# No history among the first 400 ends in a contest in which Ray's workers could keep every slot.
SEEDS = [*range(400), 450, 612]


def test_no_history_breaks_a_rule_and_every_fault_meets_every_state():
    seen = Counter()
    failure = first_failure(SEEDS, seen)
    assert failure is None, failure
    endings = set(Cause) - {Cause.OUTDATED, Cause.CLUSTER_MAXIMUM, Cause.GROUP_MAXIMUM}
    expected = [
        *itertools.product(NODE_FAULTS, STATES),
        *(("outage", it) for it in OUTAGES),
        *(("request", it) for it in ("late", "twice", "never", "unanswered")),
        *(("ending", it.value) for it in endings - {Cause.OUT_OF_MEMORY, Cause.TERMINATED}),
    ]
    assert [it for it in expected if not seen[it]] == []


def no_deadline_for_a_silent_task(patch):
    kept = [it for it in policies.WHILE_OPEN if it is not deadlines.fail_silent_nodes]
    patch.setattr(policies, "WHILE_OPEN", kept)


def scale_calls_ray_itself(patch):
    resize = World.resize

    def resize_and_drain(world, *arguments):
        resize(world, *arguments)
        world.loop.ray.poll()

    patch.setattr(World, "resize", resize_and_drain)


def a_drain_counts_only_once_the_raylet_answers(patch):
    drain = Registry.drain
    patch.setattr(Registry, "drain", lambda it, node_id, cause, _: drain(it, node_id, cause, True))


def a_returning_worker_waits_its_turn_in_sparks_queue(patch):
    patch.setattr(sharing, "_ranks", lambda cluster, is_waiting: {})


def busy_workers_never_leave(patch):
    patch.setattr(Shares, "must_leave", lambda shares, node, taken: False)


def a_worker_parks_while_its_task_runs(patch):
    answered = Registry.cordon_answered
    patch.setattr(
        Registry,
        "cordon_answered",
        lambda it, n, order, _, kept: answered(it, n, order, True, kept),
    )


def a_parked_workers_room_counts_as_free(patch):
    for module in (admission, rules):
        patch.setattr(module, "fit_on_one_executor", lambda footprints: True)


# The seed that is tried first only saves time. If it misses the fault, the others are tried.
@pytest.mark.parametrize(
    ("put_back", "rule", "first"),
    [
        (no_deadline_for_a_silent_task, "no node outstays its deadline", 170),
        (scale_calls_ray_itself, "only its reader waits on an engine", 0),
        (a_drain_counts_only_once_the_raylet_answers, "no more workers than the maximum", 0),
        (a_returning_worker_waits_its_turn_in_sparks_queue, "neither engine starves", 4),
        (busy_workers_never_leave, "neither engine starves", 612),
        (a_worker_parks_while_its_task_runs, "never more computing than slots", 0),
        (
            a_parked_workers_room_counts_as_free,
            "no more workers than an executor has room for",
            290,
        ),
    ],
)
def test_a_fault_that_is_put_back_is_caught_and_its_history_shrunk(
    monkeypatch, put_back, rule, first
):
    put_back(monkeypatch)
    failure = first_failure(sorted(SEEDS, key=lambda it: it != first), Counter())
    assert failure, "no history catches it"
    assert failure.startswith("Seed ") and rule in failure, failure
    whole = history_from(int(failure.split()[1]))
    assert failure.count("\n  after ") < len(whole.steps), failure
