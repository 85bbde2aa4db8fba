"""When placement groups leave a task no CPU, and when it only seems so."""

import dataclasses

import pytest

from ray_on_spark.autoscaler.request import Request
from ray_on_spark.control.actions import KeepTimer, RecordEvent
from ray_on_spark.control.load import Load, RayNode
from ray_on_spark.control.policies.notices import warn_of_starved_tasks
from ray_on_spark.control.state import Reading, SparkView
from ray_on_spark_server.nodes import Slot, State
from tests.support.cluster_states import NOW, QUIET_SPARK, state_of, worker
from tests.support.plans import plan_for

GROUP = "a" * 36
TASK = Request((("CPU", 1.0),))
RUNNING = (worker(State.RUNNING, 1), worker(State.RUNNING, 2))


def told(reserved=(2, 2), nodes=RUNNING, request=TASK, seconds=30, most=2, slots=8):
    """What is said in so many seconds, with one pass in each."""
    totals = ({"CPU": 2, f"CPU_group_{GROUP}": n, f"CPU_group_0_{GROUP}": n} for n in reserved)
    load = Load(
        {f"ray-{n}": RayNode(it, {}, 0, {}) for n, it in enumerate(totals, 1)}, {request: 3}
    )
    spark = SparkView(Reading(dataclasses.replace(QUIET_SPARK, total_slots=slots), NOW))
    plan = plan_for(min_workers=0, max_workers=most, cpus=2)
    timers, messages = {}, []
    for _ in range(seconds):
        cluster = state_of(*nodes, load=load, plan=plan, spark=spark, timers=timers)
        decided = list(warn_of_starved_tasks(cluster))
        messages += [it.message for it in decided if isinstance(it, RecordEvent)]
        conditions = [(it.timer, it.subject) for it in decided if isinstance(it, KeepTimer)]
        timers = {it: timers.get(it, NOW) - 1 for it in conditions}
    return messages


def test_it_is_said_once_with_the_numbers_and_the_fix():
    (message,) = told()
    assert "4 of the 4 CPUs" in message and "3 tasks of {CPU: 1}" in message
    assert "num_workers" in message and "cluster.adapt(maximum=3)" in message


def test_cpus_left_over_in_pieces_are_no_help():
    (message,) = told(reserved=(1.5, 1.5))
    assert "3 of the 4 CPUs" in message


def test_where_spark_is_full_a_higher_maximum_is_no_fix():
    (message,) = told(most=3, slots=4)
    assert "give Spark more cores" in message and "adapt" not in message


@pytest.mark.parametrize(
    "facts",
    [
        {"seconds": 9},
        {"reserved": (2, 1)},
        {"reserved": (0, 0)},
        {"most": 3},
        {"nodes": (RUNNING[0], worker(State.RUNNING, 2, sharing={"slot": Slot.LEAVING}))},
        {"request": Request(((f"CPU_group_{GROUP}", 1.0),))},
        {"request": Request((("CPU", 3.0),))},
    ],
    ids=["brief", "a free CPU", "only busy", "can grow", "cordon", "in the group", "infeasible"],
)
def test_other_waits_are_not_starvation(facts):
    assert told(**facts) == []
