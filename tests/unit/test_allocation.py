"""The empty tasks that make up for an `executorAllocationRatio` below 1."""

import math
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_on_spark.control.actions import KeepBacklog
from ray_on_spark.control.policies import decide
from ray_on_spark.control.state import Phase, Reading, SparkView
from ray_on_spark_server.nodes import Claim, NodeJob, State, TaskShape
from ray_on_spark_server.spark import backlog
from ray_on_spark_server.spark.jobs import SparkLoad
from tests.support.cluster_states import NOW, state_of, worker
from tests.support.plans import plan_for
from tests.support.waiting import wait_until

DYNAMIC = {"spark.dynamicAllocation.enabled": "true", "spark.dynamicAllocation.maxExecutors": "10"}
WIDE = TaskShape(4, 0)


def wanted(running, queued, slots=4, users=(0, 0), ratio=0.3, shape=None, waited=5, **rest):
    """Executors have four cores. Without `slots`, Spark shows no load, as over Connect."""
    plan = plan_for(DYNAMIC, min_workers=0, max_workers=100, cpus=shape.cpus if shape else 1)
    nodes = [
        worker(state, number, NOW - waited, job=NodeJob(Claim(1, shape), 0))
        for number, state in enumerate([State.RUNNING] * running + [State.QUEUED] * queued)
    ]
    load = SparkLoad(slots, *users, busy=any(users), worker_jobs=len(nodes)) if slots else None
    spark = SparkView(Reading(load, NOW), shows_load=bool(load))
    cluster = state_of(*nodes, plan=plan, spark=spark, allocation_ratio=ratio, **rest)
    return {it.shape: it.tasks for it in decide(cluster) if isinstance(it, KeepBacklog)}


@given(st.integers(1, 36), st.integers(1, 100), st.sampled_from([4, None]))
def test_spark_comes_to_ask_for_just_the_slots_of_all_workers(queued, percent, slots):
    empty = wanted(4, queued, slots, ratio=percent / 100).get(None, 0)
    assert math.ceil((4 + queued + empty) * (percent / 100)) == 4 + queued


@pytest.mark.parametrize(
    ("facts", "tasks"),
    [
        ({"running": 1, "queued": 2, "shape": WIDE}, {WIDE: 4}),
        ({"running": 4, "queued": 90}, {None: 91}),  # for the maximum of 40
        ({"running": 0, "queued": 1, "users": (4, 0)}, {None: 9}),
        ({"running": 0, "queued": 2, "users": (4, 500)}, {None: 2}),
        ({"running": 4, "queued": 0}, {}),
        ({"running": 4, "queued": 4, "ratio": 1.0}, {}),
        ({"running": 4, "queued": 4, "waited": 0}, {}),
        ({"running": 4, "queued": 4, "slots": 8}, {}),
        ({"running": 40, "queued": 4, "slots": 40}, {}),
        ({"running": 10, "queued": 4, "shape": WIDE}, {}),
        ({"running": 4, "queued": 4, "phase": Phase.CLOSING}, {}),
    ],
)
def test_they_wait_only_while_more_executors_would_start_a_worker(facts, tasks):
    assert wanted(**facts) == tasks


class FullSpark:
    def __init__(self):
        self.jobs = {}

    def run(self, job):
        self.jobs[job.group_id] = job.tasks, (ended := threading.Event())
        ended.wait()
        del self.jobs[job.group_id]

    def cancel(self, group_id):
        if job := self.jobs.get(group_id):
            job[1].set()

    def wait_for(self, *sizes):
        wait_until(lambda: tuple(it[0] for it in list(self.jobs.values())) == sizes, "the jobs")


def test_a_backlog_is_topped_up_and_trimmed_and_is_not_replaced_at_once(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(backlog, "time", clock)
    spark = FullSpark()
    kept = backlog.Backlog(spark)
    for tasks, sizes in ((5, [5]), (8, [5, 3]), (6, [5, 1]), (5, [5]), (2, [2])):
        kept.keep({None: tasks})
        spark.wait_for(*sizes)

    def has_threads():
        return any(it.name == "ray-on-spark backlog" for it in threading.enumerate())

    spark.cancel(*spark.jobs)  # as by the user
    wait_until(lambda: not has_threads(), "its end")
    kept.keep({None: 2})
    assert not has_threads()
    clock.monotonic = lambda: 10
    kept.keep({None: 2})
    kept.close()
    assert not (has_threads() or spark.jobs)
