"""Who parks and who returns, from cluster states made by hand."""

import dataclasses
from collections import Counter

import pytest

from ray_on_spark.autoscaler.request import Request
from ray_on_spark.control import actions
from ray_on_spark.control.load import PlacementGroup, RayNode
from ray_on_spark.control.policies.shares import Shares
from ray_on_spark.control.state import Reading, SparkView, Timer
from ray_on_spark.reporting.events import EventLog
from ray_on_spark.reporting.reporter import HandoverEvents
from ray_on_spark_server.nodes import Claim, Reason, Slot, State, TaskShape
from ray_on_spark_server.spark.jobs import SparkLoad
from tests.support.cluster_states import NOW, worker
from tests.support.plans import plan_for
from tests.support.situations import NARROW, ONE_CPU, WIDE, count, decided, node, situation

FOUR = [node(n) for n in (1, 2, 3, 4)]
FOUR_PARKED = [node(n, Slot.PARKED) for n in (1, 2, 3, 4)]


@pytest.mark.parametrize(("waiting", "leaving"), [(0, 0), (1, 1), (3, 3), (99, 4)])
def test_as_many_idle_workers_leave_as_spark_has_tasks_for(waiting, leaving):
    assert count(actions.Leave, situation(*FOUR, spark=(4, 0, waiting))) == leaving


@pytest.mark.parametrize(("too_soon", "seconds"), [(False, 0.15), (True, 1)])
def test_a_worker_parks_after_a_short_idle_time_or_a_longer_one_if_it_parked_too_soon_before(
    too_soon, seconds
):
    def leaves(idle_for):
        timers = {(Timer.WORKER_NOT_COMPUTING, "worker-1"): NOW - idle_for}
        it = node(1, parked_too_soon=too_soon)
        return count(actions.Leave, situation(it, spark=(1, 0, 1), timers=timers))

    assert (leaves(seconds - 0.01), leaves(seconds + 0.01)) == (0, 1)


def test_none_leaves_with_lending_off_or_for_tasks_that_free_slots_are_about_to_take():
    assert not count(actions.Leave, situation(*FOUR, spark=(4, 0, 9), lend_to_spark=False))
    assert not count(actions.Leave, situation(*FOUR, spark=(6, 0, 2)))
    stuck = {Timer.SPARK_WAITING_BESIDE_FREE_SLOTS: NOW - 1}
    assert count(actions.Leave, situation(*FOUR, spark=(6, 0, 2), timers=stuck)) == 2


def test_a_new_worker_keeps_its_request_while_the_slots_that_look_free_may_be_its_own():
    def withdrawn(spark, **rest):
        queued = worker(State.QUEUED, 1)
        return count(actions.Withdraw, situation(queued, spark=spark, **rest))

    assert withdrawn((4, 0, 9), timers={Timer.SPARK_WAITING_BESIDE_FREE_SLOTS: NOW - 2}) == 0
    assert withdrawn((4, 4, 9), ray_share=0) == 1


@pytest.mark.parametrize(("share", "rays"), [(0, 0), (0.25, 1), (0.5, 2), (0.75, 3), (1, 4)])
def test_when_both_want_everything_ray_ends_up_with_its_share_from_either_side(share, rays):
    both = {"demand": 99, "ray_share": share}
    from_all = situation(*FOUR, busy=(1, 2, 3, 4), spark=(4, 0, 99), **both)
    from_none = situation(*FOUR_PARKED, spark=(4, 4, 99), **both)
    assert (4 - count(actions.Leave, from_all), count(actions.Reclaim, from_none)) == (rays, rays)


def test_ray_has_what_spark_leaves_and_only_the_workers_that_its_work_needs():
    assert count(actions.Reclaim, situation(*FOUR_PARKED, spark=(4, 1, 0), demand=99)) == 3
    assert count(actions.Reclaim, situation(*FOUR_PARKED, spark=(4, 1, 0), demand=1)) == 1
    assert count(actions.Reclaim, situation(node(1), node(2, Slot.PARKED), demand=1)) == 0


@pytest.mark.parametrize(("overrun", "turn"), [(0, 6), (2, 8), (30, 8.5)])
def test_a_worker_as_wide_as_spark_takes_turns_and_an_overrun_is_made_up_for(overrun, turn):
    both = {"demand": 99, "plan": WIDE}

    def leaves(after):
        it = node(1, got_slots_at=NOW - after, handover_seconds=overrun)
        return count(actions.Leave, situation(it, busy=[1], spark=(4, 0, 99), **both))

    def returns(after):
        facts = {"since": NOW - after, "reason": Reason.SHARE, "handover_seconds": overrun}
        return count(
            actions.Reclaim, situation(node(1, Slot.PARKED, **facts), spark=(4, 4, 99), **both)
        )

    assert [it(turn + off) for it in (leaves, returns) for off in (-0.1, 0)] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("is_new_one_waiting", "left", "returns"), [(1, 0, 0), (1, 1, 1), (0, 0, 1)]
)
def test_a_queue_that_only_a_new_worker_can_serve_calls_no_parked_one_back(
    is_new_one_waiting, left, returns
):
    nodes = [node(1, Slot.PARKED, has_queue=True), *[worker(State.HELD, 2)] * is_new_one_waiting]
    cluster = situation(*nodes, spark=(2, 2, 20))
    cluster.ray_load.nodes["ray-1"] = RayNode(
        {"CPU": 1, "disk": 1}, {"CPU": 1, "disk": left}, 0, {}
    )
    cluster.ray_load.requests[Request((("disk", 1),))] = 1
    assert count(actions.Reclaim, cluster) == returns


def test_a_wide_worker_gathers_its_cores_from_a_busy_spark_and_takes_them_whole_from_an_idle_one():
    def claim(spark):
        cluster = situation(node(1, Slot.PARKED), spark=spark, demand=1, plan=WIDE)
        return decided(actions.Reclaim, cluster)[0].claim

    assert claim((4, 4, 9)) == Claim(4, None, ("host", "1"))
    assert claim((4, 0, 0)) == Claim(1, TaskShape(4, 0), ("host", "1"))


def test_a_placement_group_may_go_beyond_the_share_but_many_small_ones_may_not():
    def returning(*sizes):
        groups = [PlacementGroup("PACK", {ONE_CPU: it}) for it in sizes]
        return count(actions.Reclaim, situation(*FOUR_PARKED, spark=(4, 4, 99), groups=groups))

    assert (returning(3), returning(1, 1, 1, 1), returning(99)) == (3, 2, 0)


def test_what_keeps_slots_leaves_room_for_a_group_and_for_the_tasks_that_it_may_wait_for():
    def returning(kept, **wants):
        nodes = [node(n, kept_by="actor A") for n in range(1, kept + 1)] + FOUR_PARKED[kept:]
        facts = {"busy": range(1, kept + 1), "spark": (4, 4 - kept, 99), **wants}
        return count(actions.Reclaim, situation(*nodes, **facts))

    pair = [PlacementGroup("PACK", {ONE_CPU: 2})]
    assert [returning(kept, groups=pair) for kept in (1, 2)] == [2, 0]
    assert [returning(kept, demand=99) for kept in (1, 2, 3)] == [1, 1, 0]


@pytest.mark.parametrize("spark", [(2, 1, 0), (2, 2, 9)], ids=["a straggler", "long tasks"])
def test_a_second_worker_asks_too_when_the_firsts_executor_is_busy(spark):
    def changes(waited):
        first = node(1, Slot.RETURNING, since=NOW - waited)
        cluster = situation(first, node(2, Slot.PARKED), spark=spark, demand=1)
        return [type(it) for it in decided(actions.Reclaim | actions.Withdraw, cluster)]

    assert (changes(0.9), changes(1)) == ([], [actions.Reclaim])


@pytest.mark.parametrize(("times_short", "patience"), [(0, 30), (2, 120)])
def test_a_wide_worker_does_not_sit_for_ever_on_some_of_its_cores(times_short, patience):
    def pauses(waited, waiting=9):
        facts = {"since": NOW - waited, "times_short": times_short, "claim": Claim(4)}
        it = node(1, Slot.RETURNING, **facts)
        cluster = situation(it, spark=(4, 1, waiting), demand=9, plan=WIDE)
        return [it.pause for it in decided(actions.Withdraw, cluster)]

    assert (pauses(patience - 1), pauses(patience), pauses(999, 0)) == ([], [patience / 2], [])


def test_another_worker_is_asked_when_the_first_has_a_long_task():
    def asked(waited):
        first = node(1, Slot.LEAVING, reason=Reason.SHARE, since=NOW - waited)
        timers = {(Timer.DUE_TO_SPARK, "worker-1"): NOW - waited}
        cluster = situation(first, node(2), busy=(1, 2), spark=(2, 0, 9), timers=timers)
        return count(actions.Leave, cluster)

    assert (asked(1), asked(3)) == (0, 1)


def test_once_spark_is_idle_a_worker_returns_unless_it_is_only_waiting_to_end():
    cluster = situation(*FOUR_PARKED[:2], empty=[1], timers={Timer.SPARK_IDLE: NOW - 5})
    assert [it.node.node_id for it in decided(actions.Reclaim, cluster)] == ["worker-2"]
    assert not count(
        actions.Reclaim, situation(*FOUR_PARKED[:2], timers={Timer.SPARK_IDLE: NOW - 4})
    )


def test_before_an_executor_would_be_taken_a_worker_with_state_returns_and_one_without_ends():
    group = dataclasses.replace(NARROW.groups["worker"], idle_timeout=3600)
    plan = dataclasses.replace(NARROW, groups={"worker": group}, executor_idle_timeout=60)

    def after(seconds):
        facts = {
            "empty": [1],
            "spark": (4, 1, 0),
            "timers": {Timer.SPARK_HAS_SPARE_SLOT: NOW - seconds},
        }
        cluster = situation(*FOUR_PARKED[:2], plan=plan, **facts)
        return [
            (type(it), it.node.node_id) for it in decided(actions.Drain | actions.Reclaim, cluster)
        ]

    assert after(29) == []
    assert after(30) == [(actions.Drain, "worker-1"), (actions.Reclaim, "worker-2")]


def test_a_full_executor_is_known_by_its_id_however_its_host_is_spelled():
    full = node(1, Slot.PARKED, executor=("[fd00:0:0:0:0:0:0:1]", "1"))
    cluster = situation(full, worker(State.HELD, 2), spark=(8, 0, 0), plan=WIDE)
    listed = (("[fd00::1]", "1"), ("[fd00::2]", "2"))
    view = dataclasses.replace(cluster.spark, executors=listed)
    (submitted,) = decided(actions.Submit, dataclasses.replace(cluster, spark=view))
    assert submitted.claim.executor == listed[1]


def test_where_no_executor_can_be_chosen_workers_ask_for_any_with_one_task():
    def state_with(new):
        cluster = situation(node(1, Slot.PARKED), new, demand=9, plan=WIDE)
        load = SparkLoad(8, 1, 0, busy=True, can_choose_executors=False)
        return dataclasses.replace(cluster, spark=SparkView(Reading(load, NOW)))

    asked = decided(actions.Reclaim | actions.Submit, state_with(worker(State.HELD, 2)))
    assert [it.claim for it in asked] == [Claim(1, TaskShape(4, 0))] * 2
    assert not count(actions.Withdraw, state_with(worker(State.QUEUED, 2)))


def test_the_autoscaler_may_add_a_worker_only_if_no_parked_one_will_do():
    def most(*nodes):
        (published,) = decided(actions.PublishBounds, situation(*nodes, demand=9))
        return published.bounds["worker"][1]

    assert most(node(1, Slot.PARKED)) == most(node(1, Slot.RETURNING, since=NOW - 2)) == 1
    assert most(node(1)) == most(node(1, Slot.RETURNING, since=NOW - 3)) == 8


def test_a_worker_that_cannot_get_its_slots_back_is_drained_and_the_user_told():
    cluster = situation(node(1, Slot.PARKED, failed_claims=("No way in.",) * 3))
    assert [it.only_if_idle for it in decided(actions.Drain, cluster)] == [False]
    assert "No way in." in decided(actions.RecordEvent, cluster)[0].message


@pytest.mark.parametrize(("running", "kind"), [(0, "spark_blocked"), (1, "slots_kept")])
def test_what_keeps_a_slot_is_told_once_however_many_queries_wait(running, kind):
    kept, told, timers = node(1, kept_by="actor Model", kept_at=NOW), [], {}
    for is_waiting in (True, True, False, True):
        timers |= (
            {Timer.SPARK_WAITING: 0.0, Timer.SPARK_BLOCKED: 0.0}
            if is_waiting
            else {Timer.SPARK_IDLE: 0.0}
        )
        spark = (1 + running, running, 1) if is_waiting else (1, 0, 0)
        cluster = situation(kept, busy=[1], spark=spark, timers=timers, ray_share=1)
        told += decided(actions.RecordEvent, cluster)
        timers = {(it.timer, it.subject): 0.0 for it in decided(actions.KeepTimer, cluster)}
    assert [(it.kind, "worker-1 (actor Model)" in it.message) for it in told] == [(kind, True)]


@pytest.mark.parametrize(("blocked", "warnings"), [(11, 0), (20, 1)])
def test_rays_turn_on_a_wide_worker_is_no_cause_for_a_warning(blocked, warnings):
    timers = dict.fromkeys((Timer.SPARK_WAITING, Timer.SPARK_BLOCKED), NOW - blocked)
    cluster = situation(node(1), busy=[1], spark=(4, 0, 9), plan=WIDE, timers=timers)
    assert count(actions.RecordEvent, cluster) == warnings


def test_an_hour_of_hand_overs_every_second_makes_eighteen_events():
    log = EventLog("name", [])
    handovers, before = HandoverEvents(log), node(1)
    for second in range(3600):
        after = node(1, Slot.HOLDING if second % 2 else Slot.PARKED, since=second)
        handovers.note(before, after)
        handovers.flush(now=second + 1)
        before = after
    assert Counter(it.kind for it in log.all()) == {"lending": 6, "returning": 6, "handovers": 6}
    assert log.all()[-1].details == {"parked": 300, "returned": 300}


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize(("share", "slots", "whole"), [(0.28, 25, 7), (0.58, 50, 29)])
def test_a_share_of_whole_slots_is_exact_despite_floating_point(share, slots, whole, width):
    plan = plan_for(cores=16, min_workers=0, max_workers=2, cpus=width)
    gave_way, working = node(1, Slot.PARKED, reason=Reason.SHARE), node(2)
    cluster = situation(gave_way, working, spark=(slots, 0, 99), plan=plan, ray_share=share)
    shares = Shares.of(cluster)
    assert not shares.may_take(gave_way, taken=whole)
    assert not shares.must_leave(working, taken=whole)
    assert shares.allowance == whole
