"""When an engine's wait is ended and by how much, from cluster states made by hand."""

import dataclasses
from types import SimpleNamespace

import pytest

from ray_on_spark.control import actions
from ray_on_spark.control.load import RayNode
from ray_on_spark.control.state import Timer
from ray_on_spark.control.timings import Timings
from ray_on_spark.reporting.oversubscription import OversubscriptionLog
from ray_on_spark_server.nodes import Claim, CordonReport, NodeJob, Opening, Reason, Slot, State
from ray_on_spark_server.registry.snapshot import Waits
from ray_on_spark_server.spark.connect_load import unfinished_tasks
from tests.support.cluster_states import NOW, worker
from tests.support.situations import WIDE, count, decided, node, situation

LIMIT = Timings().oversubscribe_after
ONLY_ACTORS = CordonReport(has_tasks=False, has_gpus=False)


def leaving(number, cordon=ONLY_ACTORS, is_busy=True, reason=Reason.SHARE):
    facts = {"cordon": cordon, "is_busy": is_busy, "is_watched": True, "kept_by": "actor A"}
    return node(number, Slot.LEAVING, reason=reason, **facts)


def since(timer, seconds, *numbers):
    return {(timer, f"worker-{it}"): NOW - seconds for it in numbers}


def with_waits(cluster, **waits):
    registry = dataclasses.replace(cluster.registry, waits=Waits(**waits))
    return dataclasses.replace(cluster, registry=registry)


@pytest.mark.parametrize(("is_busy", "parks"), [(False, 1), (None, 0), (True, 0)])
def test_an_actor_lends_its_slot_at_once_only_if_it_is_known_to_be_idle(is_busy, parks):
    it = leaving(1, is_busy=is_busy, reason=Reason.IDLE)
    assert count(actions.Park, situation(it, busy=[1], spark=(1, 0, 1))) == parks


@pytest.mark.parametrize(
    ("waited", "settings", "parks"),
    [
        (LIMIT - 0.1, {}, 0),
        (LIMIT, {}, 2),
        (LIMIT, {"ray_share": 0.75}, 1),
        (LIMIT, {"ray_share": 1}, 0),
        (LIMIT, {"lend_to_spark": False}, 0),
    ],
)
def test_busy_workers_park_once_spark_has_waited_and_only_for_its_share(waited, settings, parks):
    numbers = (1, 2, 3, 4)
    facts = {"busy": numbers, "timers": since(Timer.DUE_TO_SPARK, waited, *numbers), **settings}
    cluster = situation(*map(leaving, numbers), spark=(4, 0, 99), can_add=True, **facts)
    assert (count(actions.Park, cluster), count(actions.AddCores, cluster)) == (parks, 0)


@pytest.mark.parametrize(
    ("can_add", "ending"), [(True, actions.AddCores), (False, actions.Park)], ids=["cores", "none"]
)
def test_beside_a_wide_worker_spark_gets_half_as_extra_cores_if_it_can(can_add, ending):
    facts = {"busy": [1], "timers": since(Timer.DUE_TO_SPARK, LIMIT, 1), "plan": WIDE}
    cluster = situation(leaving(1), spark=(4, 0, 99), can_add=can_add, **facts)
    (action,) = decided(actions.Park | actions.AddCores, cluster)
    assert isinstance(action, ending) and getattr(action, "cores", 2) == 2


@pytest.mark.parametrize(
    ("slot", "waited", "cores"), [(Slot.HOLDING, 9, 0), (Slot.LEAVING, 0, 0), (Slot.LEAVING, 9, 1)]
)
def test_spark_gets_no_extra_core_beside_a_worker_that_is_about_to_park(slot, waited, cores):
    it = node(1, slot, reason=Reason.SHARE, since=NOW - waited)
    facts = {"busy": [1], "timers": since(Timer.DUE_TO_SPARK, 9, 1), "ray_share": 0}
    assert count(actions.AddCores, situation(it, spark=(1, 0, 9), can_add=True, **facts)) == cores


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_worker_whose_gpu_is_in_use_never_parks(is_busy):
    it = leaving(1, CordonReport(has_tasks=False, has_gpus=True), is_busy)
    facts = {"busy": [1], "timers": since(Timer.DUE_TO_SPARK, 99, 1), "ray_share": 0}
    cluster = situation(it, spark=(1, 0, 9), can_add=True, **facts)
    assert decided(actions.Park | actions.AddCores, cluster) == [actions.AddCores("1", 1)]


@pytest.mark.parametrize(
    ("waited", "waiting_tasks", "cpus"), [(LIMIT - 0.1, 0, 0), (LIMIT, 0, 2), (0.5, 2, 4)]
)
def test_a_returning_worker_opens_rays_share_and_the_slots_of_tasks_that_wait_for_ray(
    waited, waiting_tasks, cpus
):
    it = node(1, Slot.RETURNING, claim=Claim(4), since=NOW - waited)
    timers = since(Timer.DUE_TO_RAY, waited, 1)
    cluster = situation(it, spark=(4, 4, 9), demand=99, plan=WIDE, timers=timers, can_add=True)
    openings = [
        it.opening for it in decided(actions.Open, with_waits(cluster, spark_tasks=waiting_tasks))
    ]
    assert openings == ([Opening(cpus)] if cpus else [])


@pytest.mark.parametrize(("misses", "openings"), [(1, 0), (2, 1)])
def test_a_worker_whose_tasks_keep_landing_elsewhere_is_opened(misses, openings):
    it = node(1, Slot.PARKED, misses=misses, may_ask_at=NOW + 1)
    assert count(actions.Open, situation(it, spark=(2, 1, 0), demand=1)) == openings


@pytest.mark.parametrize(("ranked", "cores"), [([], []), (["job-1"], [actions.AddCores("1", 1)])])
def test_a_first_worker_gets_an_extra_core_only_once_its_task_is_first_in_the_queue(ranked, cores):
    new = worker(State.QUEUED, job=NodeJob(Claim(executor=("host", "1")), 0))
    facts = {"timers": since(Timer.DUE_TO_RAY, LIMIT, 1), "can_add": True, "ranked": ranked}
    cluster = situation(new, spark=(2, 2, 9), demand=1, **facts)
    assert decided(actions.AddCores, cluster) == cores


@pytest.mark.parametrize(("in_use", "cores"), [(0, 1), (1, 2), (3, 2)])
def test_a_second_worker_gets_its_core_on_top_of_the_one_that_the_first_still_uses(in_use, cores):
    new = worker(State.QUEUED, 2, job=NodeJob(Claim(executor=("host", "1")), 0))
    facts = {"timers": since(Timer.DUE_TO_RAY, LIMIT, 2), "can_add": True, "ranked": ["job-2"]}
    facts["spark_facts"] = {"extra_cores_in_use": {"1": in_use}}
    cluster = situation(node(1), new, busy=[1], spark=(4, 4, 0), demand=1, **facts)
    assert decided(actions.AddCores, cluster) == [actions.AddCores("1", cores)]


@pytest.mark.parametrize(("running", "submitted"), [(0, 0), (2, 1)])
def test_a_barrier_stage_holds_back_a_first_worker_only_if_it_could_start(running, submitted):
    facts = {"spark": (2, running, 2), "spark_facts": {"barrier_tasks": 2}, "demand": 1}
    assert count(actions.Submit, situation(worker(State.HELD), **facts)) == submitted


def on_one_gpu_task(*, tasks_take_gpus, gpus_in_use=1, demand=0):
    it = leaving(1, CordonReport(has_tasks=True, has_gpus=True))
    plan = dataclasses.replace(WIDE, tasks_take_gpus=tasks_take_gpus)
    facts = {"timers": since(Timer.DUE_TO_SPARK, 99, 1), "plan": plan, "demand": demand}
    cluster = situation(it.with_sharing(kept_by=""), spark=(4, 0, 9), can_add=True, **facts)
    free = {"CPU": 3, "GPU": 2 - gpus_in_use}
    cluster.ray_load.nodes["ray-1"] = RayNode({"CPU": 4, "GPU": 2}, free, 0, {})
    return cluster


def test_one_long_task_on_a_gpu_does_not_keep_ray_from_its_share_of_the_cpus():
    (opened,) = decided(actions.Open, on_one_gpu_task(tasks_take_gpus=False, demand=9))
    assert opened.opening == Opening(2)


@pytest.mark.parametrize(
    ("fed_gpus", "in_use", "parks"),
    [(None, 1, 0), ({"ray-9": 1}, 1, 0), ({"ray-1": 1}, 2, 0), ({"ray-1": 1}, 1, 1)],
)
def test_tasks_that_feed_a_pool_get_no_gpu_of_other_work(fed_gpus, in_use, parks):
    cluster = on_one_gpu_task(tasks_take_gpus=True, gpus_in_use=in_use)
    assert count(actions.Park, with_waits(cluster, fed_gpus=fed_gpus)) == parks


@pytest.mark.parametrize(("is_busy", "sparks", "over"), [(True, 2, 1), (True, 1, 0), (False, 2, 0)])
def test_only_work_that_computes_counts_as_oversubscription(is_busy, sparks, over):
    it = node(1, Slot.PARKED, cordon=ONLY_ACTORS, is_busy=is_busy)
    cluster = situation(it, spark=(2, sparks, 0))
    cluster.ray_load.nodes["ray-1"] = RayNode({"CPU": 1}, {}, 0, {})
    assert cluster.oversubscribed_slots == over


def test_an_hour_of_short_periods_is_counted_to_the_second_in_few_events():
    log = OversubscriptionLog()
    for now in range(3600):
        log.note(
            SimpleNamespace(now=now, oversubscribed_slots=2 * (now % 10 < 3), timings=Timings())
        )
    log.close()
    events = log.take_events()
    sums = [details for kind, _, details in events if kind == "oversubscription"]
    assert (log.seconds, log.slot_seconds, len(events)) == (1080, 2160, 18)
    assert [sum(it[name] for it in sums) for name in ("seconds", "periods")] == [1080, 360]


@pytest.mark.parametrize(
    ("stages", "tasks"),
    [([], 0), ([(8, 3), (200, 0)], 5), ([(8, 0), (1, 0)], 8), ([(8, 8), (4, 1)], 3)],
    ids=["none", "one has not begun", "none has begun", "one has ended"],
)
def test_over_connect_only_the_tasks_of_running_stages_count(stages, tasks):
    reported = [
        SimpleNamespace(stage_id=n, num_tasks=total, num_completed_tasks=done, done=total == done)
        for n, (total, done) in enumerate(stages)
    ]
    assert unfinished_tasks(reported) == tasks
