"""Hundreds of histories, and proof that they catch the faults that the loop is built against."""

import itertools
from collections import Counter

import pytest

from ray_on_spark.control import policies
from ray_on_spark.control.policies import admission, deadlines, oversubscription, sharing
from ray_on_spark.control.policies.shares import Shares
from ray_on_spark.control.state import ClusterState
from ray_on_spark_server.nodes import Cause, Sharing
from ray_on_spark_server.registry import rules
from ray_on_spark_server.registry.registry import Registry
from tests.simulation.histories import STATES, first_failure, history_from
from tests.simulation.spark import Spark
from tests.simulation.world import NODE_FAULTS, OUTAGES, RAYS_WORK, SPARKS_WORK, World

# In 635 a worker's task starts on an extra core of an executor that has no room for it. In 790,
# tasks that use no CPU time hold every slot. No history among the first 420 has either.
SEEDS = [*range(420), 635, 790]


def test_no_history_breaks_a_rule_and_every_fault_meets_every_state():
    seen = Counter()
    failure = first_failure(SEEDS, seen)
    assert failure is None, failure
    endings = set(Cause) - {Cause.OUTDATED, Cause.CLUSTER_MAXIMUM, Cause.GROUP_MAXIMUM}
    expected = [
        *itertools.product(NODE_FAULTS, STATES),
        *(("outage", it) for it in OUTAGES),
        *(("standoff", it) for it in (*RAYS_WORK, *SPARKS_WORK)),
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
        lambda it, n, order, *_: answered(it, n, order, None, "", False),
    )


def actors_and_placement_groups_keep_their_slots(patch):
    patch.setattr(ClusterState, "lends_reservations", False)
    patch.setattr(oversubscription, "give_spark_its_share", lambda *_: [])


def a_sleeping_task_passes_for_an_idle_actor_again_and_again(patch):
    patch.setattr(Sharing, "_lifted_cordon", lambda *_: {"cordon": None, "opening": None})
    patch.setattr(ClusterState, "last_parked_at", property(lambda cluster: cluster.now))


def workers_queue_in_a_fair_pool_like_any_other(patch):
    patch.setattr(Spark, "POOL_OF_WORKERS", "default")


def ray_waits_for_the_spark_tasks_that_wait_for_it(patch):
    patch.setattr(oversubscription, "give_ray_its_share", lambda *_: [])


def a_parked_workers_room_counts_as_free(patch):
    for module in (admission, rules):
        patch.setattr(module, "fit_on_one_executor", lambda footprints: True)


# The seed that is tried first only saves time. If it misses the fault, the others are tried.
@pytest.mark.parametrize(
    ("put_back", "rule", "first"),
    [
        (no_deadline_for_a_silent_task, "no node outstays its deadline", 170),
        (scale_calls_ray_itself, "only its reader waits on an engine", 0),
        (a_drain_counts_only_once_the_raylet_answers, "no more workers than the maximum", 1),
        (a_returning_worker_waits_its_turn_in_sparks_queue, "neither engine starves", 29),
        (busy_workers_never_leave, "neither engine starves", 20),
        (a_worker_parks_while_its_task_runs, "cores are oversubscribed only to end a wait", 20),
        (actors_and_placement_groups_keep_their_slots, "Spark has had nothing", 80),
        (a_sleeping_task_passes_for_an_idle_actor_again_and_again, "Spark has had nothing", 790),
        (workers_queue_in_a_fair_pool_like_any_other, "neither engine starves", 88),
        (ray_waits_for_the_spark_tasks_that_wait_for_it, "Ray has had nothing", 35),
        (a_parked_workers_room_counts_as_free, "no more workers than an executor has room for", 6),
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
