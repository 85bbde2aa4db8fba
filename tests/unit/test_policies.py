"""Single decisions, from cluster states made by hand. The simulation runs them all together."""

import dataclasses

import pytest

from ray_on_spark.control import actions
from ray_on_spark.control.policies import decide
from ray_on_spark.control.state import Phase, RayView, Reading, SparkView, Timer
from ray_on_spark.reporting.status_builder import status_of
from ray_on_spark_server.nodes import Cause, Ending, NodeJob, State
from ray_on_spark_server.registry.bounds import Resize
from ray_on_spark_server.spark.errors import read_executor_loss
from tests.support.cluster_states import NOW, QUIET_SPARK, load_of, state_of, worker
from tests.support.plans import plan_for

REMOVED = {"unexplained": True, "ending": Ending(Cause.OUTDATED)}
WAITING_SPARK = dataclasses.replace(QUIET_SPARK, waiting_tasks=1, busy=True)


def decided(kind, cluster):
    return [it for it in decide(cluster) if isinstance(it, kind)]


def causes(cluster):
    return [it.ending.cause for it in decided(actions.Stop | actions.ExplainRemoval, cluster)]


@pytest.mark.parametrize(
    ("node", "timers", "limit", "cause"),
    [
        (lambda _: worker(State.HELD), (Timer.SURPLUS_NODES, "worker"), 3, "no longer needed"),
        (
            lambda _: worker(State.QUEUED),
            (Timer.QUEUED_BESIDE_FREE_SLOT, "worker-1"),
            300,
            "contact lost",
        ),
        (lambda at: worker(State.STARTING, heard_at=at), None, 64, "contact lost"),
        (lambda at: worker(State.STARTING, since=at), None, 330, "launch failed"),
        (lambda at: worker(State.RUNNING, heard_at=at), None, 304, "contact lost"),
        (lambda at: worker(State.DRAINING, heard_at=at), None, 304, "contact lost"),
        (
            lambda _: worker(State.DRAINING),
            (Timer.MISSING_FROM_RAY, "worker-1"),
            15,
            "contact lost",
        ),
        (lambda at: worker(State.STOPPING, since=at, **REMOVED), None, 30, "contact lost"),
    ],
)
def test_each_state_has_a_deadline_that_counts_no_suspension_of_the_driver(
    node, timers, limit, cause
):
    def after(seconds, **facts):
        load = Reading(load_of(), NOW) if timers else Reading(None, 0.0)
        ray = RayView(load, deaths={"worker-1": None} if timers else {})
        since = NOW - seconds
        return causes(state_of(node(since), ray=ray, timers={timers: since}, **facts))

    assert (after(limit - 1), after(limit)) == ([], [cause])
    assert after(limit, awake_since=NOW - 1) == []


def test_a_job_is_cancelled_and_then_given_up_on():
    def after(seconds, **facts):
        node = worker(State.STOPPING, since=NOW - seconds, ending=Ending(Cause.IDLE), **facts)
        return [type(it) for it in decided(actions.CancelJob | actions.Abandon, state_of(node))]

    assert (after(9), after(10), after(0, attempts={})) == ([], *[[actions.CancelJob]] * 2)
    assert [after(it, job=NodeJob(epoch=0, cancelled=True)) for it in (119, 120)] == [
        [],
        [actions.Abandon],
    ]


def test_a_silent_task_is_asked_about_and_sparks_answer_ends_its_node():
    node = worker(State.STARTING, heard_at=NOW - 5)
    assert decided(actions.AskSparkAboutTask, state_of(node))
    failures = {node.node_id: Ending(Cause.EXECUTOR_LOST)}
    spark = SparkView(Reading(QUIET_SPARK, NOW), task_failures=failures)
    assert causes(state_of(node, spark=spark)) == ["executor lost"]


def test_a_worker_that_ray_still_has_outlasts_its_tasks_silence():
    assert causes(state_of(worker(State.RUNNING, heard_at=0.0), load=load_of(0))) == []


@pytest.mark.parametrize("facts", [{"total_slots": 1}, {"busy": True}, {"worker_jobs": 3}])
def test_a_queued_node_has_no_deadline_while_spark_may_be_full(facts):
    full = SparkView(Reading(dataclasses.replace(QUIET_SPARK, **facts), NOW))
    nodes = worker(State.RUNNING), worker(State.QUEUED, 2)
    timers = {(Timer.QUEUED_BESIDE_FREE_SLOT, "worker-2"): 0.0}
    assert causes(state_of(*nodes, spark=full, timers=timers)) == []


@pytest.mark.parametrize(
    ("death", "cause"),
    [
        (("AUTOSCALER_DRAIN_IDLE", ""), "idle"),
        (("AUTOSCALER_DRAIN_IDLE", "lent to Spark"), "lent to Spark"),
        (("UNEXPECTED_TERMINATION", "health check failed"), "contact lost"),
        (("EXPECTED_TERMINATION", "received SIGTERM"), "terminated from outside"),
        (("AUTOSCALER_DRAIN_PREEMPTED", "spot notice"), "terminated from outside"),
        (("AUTOSCALER_DRAIN_PREEMPTED", "the cluster was scaled down"), "asked for"),
        (None, "outdated"),
    ],
)
def test_why_ray_removed_a_node_is_read_or_inferred(death, cause):
    ray = RayView(Reading(load_of(), NOW), deaths={"worker-1": death})
    assert causes(state_of(worker(State.STOPPING, **REMOVED), ray=ray)) == [cause]


@pytest.mark.parametrize(("cleared", "cause"), [(True, "lent to Spark"), (False, "contact lost")])
def test_without_the_head_only_the_nodes_own_report_confirms_a_drain(cleared, cause):
    facts = {"unexplained": True, "ending": Ending(Cause.LENT), "cleared": cleared}
    ray = RayView(Reading(None, 0.0, "No reply."))
    assert causes(state_of(worker(State.STOPPING, since=NOW - 8, **facts), ray=ray)) == [cause]


def test_shrinking_chooses_by_a_load_that_is_newer_than_the_call():
    def drained(read_at, asked_at):
        nodes = worker(State.RUNNING), worker(State.RUNNING, 2)
        cluster = state_of(*nodes, ray=RayView(Reading(load_of(0, 9), read_at)))
        resized = dataclasses.replace(
            cluster.registry, resizes=(Resize("worker", 1, False, asked_at),)
        )
        cluster = dataclasses.replace(cluster, registry=resized)
        return [it.node.node_id for it in decided(actions.Drain, cluster)]

    assert drained(read_at=NOW - 0.5, asked_at=NOW - 0.1) == []
    assert drained(read_at=NOW, asked_at=NOW - 0.1) == ["worker-2"]
    assert drained(read_at=NOW - 3, asked_at=NOW - 1) == ["worker-2"], "a slow head delays no more"


@pytest.mark.parametrize("is_known", [True, False])
def test_an_unknown_load_is_a_problem_and_not_idleness(is_known):
    reading = Reading(load_of(9999), NOW) if is_known else Reading(load_of(9999), 0.0, "No GCS.")
    cluster = state_of(
        worker(State.RUNNING),
        ray=RayView(reading),
        spark=SparkView(Reading(WAITING_SPARK, NOW), seconds_since_user_activity=9999),
        timers={Timer.RAY_UNUSED: 0.0, Timer.SPARK_WAITING: 0.0},
        idle_limit=60,
    )
    assert bool(decided(actions.CloseCluster, cluster)) is is_known
    assert bool(decided(actions.Drain, cluster)) is is_known
    assert ["No GCS." in it for it in status_of(cluster).problems] == [True] * (not is_known)


def test_a_closing_cluster_submits_nothing_and_waits_for_no_explanation():
    nodes = worker(State.HELD), worker(State.STOPPING, 2, **REMOVED)
    cluster = state_of(*nodes, phase=Phase.CLOSING)
    assert (decided(actions.Submit, cluster), causes(cluster)) == ([], ["cluster closed"])


@pytest.mark.parametrize(("idle_seconds", "kinds"), [(0, ["spark_blocked"]), (9, [])])
def test_spark_is_not_called_blocked_when_a_slot_can_be_lent(idle_seconds, kinds):
    cluster = state_of(
        worker(State.RUNNING),
        load=load_of(idle_seconds),
        spark=SparkView(Reading(WAITING_SPARK, NOW)),
        timers={Timer.SPARK_BLOCKED: 0.0, Timer.SPARK_WAITING: 0.0},
    )
    assert [it.kind for it in decided(actions.RecordEvent, cluster)] == kinds


def test_a_slow_head_stays_known_from_one_reading_to_the_next():
    slow = Reading(load_of(9999), at=NOW - 3 - 6, took=6)  # a rest of 3 s, and the next call's 6 s
    assert state_of(ray=RayView(slow)).ray_load is not None


LOSING_ONE = SparkView(Reading(dataclasses.replace(QUIET_SPARK, leaving_executors={"1"}), NOW))


@pytest.mark.parametrize(("idle", "minimum", "replaced"), [(0, 0, 1), (9, 0, 0), (0, 2, 0)])
def test_a_decommissioned_worker_drains_and_is_replaced_unless_idle_or_rays_to_replace(
    idle, minimum, replaced
):
    nodes = [worker(State.RUNNING, it, executor=("host", str(it))) for it in (1, 2)]
    plan = plan_for(min_workers=minimum, max_workers=2, cpus=1)
    cluster = state_of(*nodes, load=load_of(idle, 0), spark=LOSING_ONE, plan=plan)
    assert decided(actions.Drain, cluster) == [actions.Drain(nodes[0], Cause.DECOMMISSIONED, False)]
    assert len(decided(actions.Replace, cluster)) == replaced


def test_a_replacement_waits_without_demand_while_the_decommissioned_worker_lives():
    nodes = worker(State.DRAINING, 1, executor=("host", "1")), worker(State.QUEUED, 2)
    facts = {"load": load_of(0), "timers": {(Timer.SURPLUS_NODES, "worker"): 0}}
    assert causes(state_of(*nodes, spark=LOSING_ONE, **facts)) == []
    assert causes(state_of(*nodes, **facts)) == ["no longer needed"]


@pytest.mark.parametrize(
    ("sparks_reason", "cause", "is_advised"),
    [
        ("Container killed by YARN for exceeding virtual memory limits.", "out of memory", True),
        ("exited with exit code 137\n\t termination reason: OOMKilled", "out of memory", True),
        ("Container killed on request. Exit code is 137", "executor lost", True),
        ("Container container_1 on host: a was preempted.", "executor lost", False),
    ],
)
def test_a_diagnosis_ends_with_sparks_reason(sparks_reason, cause, is_advised):
    node = worker(State.STOPPING, awaits_diagnosis=True, ending=Ending(Cause.CONTACT_LOST))
    plan = plan_for({"spark.master": "yarn"})
    spark = SparkView(
        Reading(QUIET_SPARK, NOW), task_failures={"worker-1": read_executor_loss(sparks_reason)}
    )
    (found,) = decided(actions.ConcludeDiagnosis, state_of(node, spark=spark, plan=plan))
    assert found.ending.cause == cause
    assert ("Raise spark.executor.memoryOverhead" in found.ending.detail) == is_advised


def test_a_diagnosis_that_spark_does_not_answer_keeps_the_first_cause():
    node = worker(State.STOPPING, awaits_diagnosis=True, ending=Ending(Cause.CONTACT_LOST))
    of_its_task = SparkView(
        Reading(QUIET_SPARK, NOW), task_failures={"worker-1": Ending(Cause.TASK_KILLED)}
    )
    assert not decided(actions.ConcludeDiagnosis, state_of(node, spark=of_its_task))
    for over in ({"timers": {(Timer.DIAGNOSIS, "worker-1"): NOW - 8}}, {"phase": Phase.CLOSING}):
        assert decided(actions.ConcludeDiagnosis, state_of(node, **over))[0].ending == node.ending


@pytest.mark.parametrize(("ids", "asks"), [({"1"}, 0), (None, 0), (set(), 1)])
def test_spark_is_asked_at_once_about_a_worker_whose_executor_it_no_longer_has(ids, asks):
    spark = SparkView(Reading(dataclasses.replace(QUIET_SPARK, executor_ids=ids), NOW))
    cluster = state_of(worker(State.RUNNING, executor=("host", "1")), spark=spark)
    assert len(decided(actions.AskSparkAboutTask, cluster)) == asks
