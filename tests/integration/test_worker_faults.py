"""Faults of workers. One cluster must recover from each of them in turn."""

import re
import signal
import threading
import time

import pytest
import ray

from tests.support.clusters import (
    Latch,
    ending_of,
    events,
    executor_of,
    job_server_client,
    processes_of,
    raylet_of,
    settle,
    small_cluster,
    supervisor_of,
    wait_for,
    workers,
)
from tests.support.leaks import active_job_groups
from tests.support.sharing import all_parked, parked
from tests.support.sparks import spark_session
from tests.support.timings import changed_timings
from tests.support.waiting import wait_until


def agent(title):
    return lambda node_id: wait_until(lambda: processes_of(node_id, title), title)[0]


OUTSIDE = "terminated from outside"
VICTIMS = {
    "raylet": (raylet_of, "crashed"),
    "supervisor": (supervisor_of, "crashed"),
    "dashboard agent": (agent("ray::DashboardAgent"), "crashed"),
    "runtime env agent": (agent("ray::RuntimeEnvAgent"), "crashed"),
    "node agent": (lambda node_id: supervisor_of(node_id).parent(), "crashed"),
    "executor": (executor_of, "executor lost"),
}


@pytest.fixture(scope="module")
def spark():
    with spark_session(
        "local-cluster[1,2,1024]", {"spark.scheduler.mode": "FAIR"}, executors=1
    ) as session:
        yield session


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def cluster(spark, logs):
    context = spark.sparkContext
    context.setJobGroup("the user's", "")
    context.addJobTag("user-tag")
    context.setLocalProperty("spark.scheduler.pool", "user-pool")
    with (
        changed_timings(longest_backoff=0),  # these faults come one after another
        small_cluster(spark, max_workers=1, collect_log_to_path=logs) as started,
    ):
        context.clearJobTags()
        context.setLocalProperty("spark.jobGroup.id", None)
        yield started
    assert list(logs.glob("*/head/gcs_server.out"))


@pytest.mark.parametrize("victim", VICTIMS)
def test_a_killed_node_is_replaced_and_its_work_retried(spark, cluster, logs, victim, tmp_path):
    find, cause = VICTIMS[victim]
    (node,), latch = settle(cluster, 1), Latch(tmp_path)
    result = latch.task(max_retries=3)
    wait_for(cluster, latch.nodes, "the task to start")

    find(node.node_id).send_signal(signal.SIGKILL)
    ending = ending_of(cluster, node)
    latch.open()

    assert (ending.cause, ending.failed) == (cause, True)
    (successor,) = settle(cluster, 1)
    assert ray.get(result) == successor.ray_node_id != node.ray_node_id
    assert processes_of(node.node_id) == []
    assert active_job_groups(spark) == {successor.spark_job_group_id}
    assert list(logs.glob(f"*/{node.node_id}/raylet.out"))


def test_work_that_is_not_retried_fails_and_the_cause_is_logged(cluster, tmp_path, caplog):
    (node,), latch = settle(cluster, 1), Latch(tmp_path)
    result = latch.task(max_retries=0)
    wait_for(cluster, latch.nodes, "the task to start")
    raylet_of(node.node_id).kill()
    told = f"{node.node_id} on .* Its raylet was killed by signal 9"
    with pytest.raises(ray.exceptions.NodeDiedError):
        ray.get(result)
    wait_for(cluster, lambda: re.search(told, caplog.text), "the cause")


def latest_job(spark, node):
    return max(spark.sparkContext.statusTracker().getJobIdsForGroup(node.spark_job_group_id))


def kill_its_task(spark, node):
    context = spark.sparkContext
    (stage,) = context.statusTracker().getJobInfo(latest_job(spark, node)).stageIds
    task = context._jsc.sc().statusStore().taskList(stage, 0, 1).apply(0)
    assert context._jsc.sc().killTaskAttempt(task.taskId(), True, "preempted")


@pytest.mark.parametrize(
    ("end", "cause", "detail"),
    [
        (lambda _, it: raylet_of(it.node_id).terminate(), OUTSIDE, "raylet was sent SIGTERM"),
        (
            lambda _, it: supervisor_of(it.node_id).terminate(),
            OUTSIDE,
            "supervisor was sent SIGTERM",
        ),
        (lambda _, it: supervisor_of(it.node_id).send_signal(signal.SIGHUP), OUTSIDE, "SIGHUP"),
    ],
    ids=["raylet", "supervisor", "hang-up"],
)
def test_a_node_that_someone_else_ends_counts_as_terminated_from_outside(
    spark, cluster, end, cause, detail
):
    (node,) = settle(cluster, 1)
    end(spark, node)
    ending = ending_of(cluster, node)
    assert (ending.cause, ending.failed, detail in ending.detail) == (cause, True, True)
    assert events(cluster, "failed")[-1].details["node_id"] == node.node_id
    wait_for(cluster, lambda: not processes_of(node.node_id), "its processes to go")


@pytest.mark.parametrize(
    "end",
    [lambda _, it: supervisor_of(it.node_id).parent().parent().kill(), kill_its_task],
    ids=["its Python", "by Spark"],
)
def test_a_worker_outlives_its_task_and_gets_another(spark, cluster, end, tmp_path):
    (node,), latch = settle(cluster, 1), Latch(tmp_path)
    result, before = latch.task(max_retries=0), latest_job(spark, node)
    wait_for(cluster, latch.nodes, "the task to start")
    end(spark, node)
    wait_for(cluster, lambda: latest_job(spark, node) > before and not parked(cluster), "its slot")
    latch.open()
    assert (ray.get(result), cluster.status().slots.held_by_ray) == (node.ray_node_id, 1)


def test_the_users_groups_tags_and_pools_do_not_mix_with_ours(spark, cluster):
    context, (node,) = spark.sparkContext, settle(cluster, 1)
    job = latest_job(spark, node)
    (stage,) = context.statusTracker().getJobInfo(job).stageIds
    store = context._jsc.sc().statusStore()
    assert store.lastStageAttempt(stage).schedulingPool() == "ray-on-spark"
    assert store.job(job).jobTags().isEmpty()

    def users_job():
        context.setJobGroup("the user's", "", interruptOnCancel=True)
        with pytest.raises(Exception, match="cancelled"):
            context.parallelize([600], 1).foreach(time.sleep)

    thread = threading.Thread(target=users_job)
    thread.start()
    wait_for(cluster, lambda: "the user's" in active_job_groups(spark), "the user's job")
    context.cancelJobGroup("the user's")
    thread.join()
    assert active_job_groups(spark) == {node.spark_job_group_id}


def test_a_parked_worker_goes_with_its_executor(spark, cluster, tmp_path):
    (node,) = settle(cluster, 1)
    with all_parked(spark, cluster, tmp_path):
        executor_of(node.node_id).kill()
        assert ending_of(cluster, node).cause == "executor lost"
        wait_for(cluster, lambda: not processes_of(node.node_id), "its processes to go")
    settle(cluster, 1)


def test_a_node_terminated_around_its_submission_leaves_no_job_and_holds_no_slot(
    spark, cluster, tmp_path
):
    (node,), client, latch = settle(cluster, 1), job_server_client(cluster), Latch(tmp_path)
    # Ray would take an idle worker for the spare one when it sees a node that it did not ask for.
    result = latch.task(max_retries=0)
    wait_for(cluster, lambda: workers(cluster)[0].idle_seconds == 0 and latch.nodes(), "work")
    cluster.adapt(maximum=2)
    for number, pause in enumerate((0, 0.001, 0.005, 0.02, 0.05, 0.2)):
        (created,) = client.create_node("worker", 1, f"short-lived {number}")
        time.sleep(pause)
        client.terminate_node(created.node_id)
    assert [it.node_id for it in settle(cluster, 1)] == [node.node_id], cluster.events()[-12:]
    latch.open()
    assert ray.get(result) == node.ray_node_id
    assert active_job_groups(spark) == {node.spark_job_group_id}
    wait_for(cluster, lambda: cluster.status().slots.free == 1, "the slot to be free")
