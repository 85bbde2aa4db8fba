"""The same scaling, under both of Ray's autoscalers."""

import time

import pytest
import ray
from ray.autoscaler.sdk import request_resources
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply
from ray.util.placement_group import placement_group, remove_placement_group

from ray_on_spark import WorkerGroup, WorkerTimeoutError
from tests.support.clusters import (
    Latch,
    batch_sizes,
    ending_of,
    events,
    node_id_task,
    processes_of,
    raylet_of,
    settle,
    small_cluster,
    wait_for,
    workers,
)
from tests.support.leaks import active_job_groups
from tests.support.sharing import all_parked

GROUPS = {
    "cpu": WorkerGroup(min_workers=0, max_workers=2, idle_timeout=3),
    "big": WorkerGroup(
        cpus=2,
        min_workers=0,
        max_workers=1,
        idle_timeout=2,
        resources={"TPU": 1},
        labels={"tier": "big"},
    ),
}
ON_CPU_GROUP = {"resources": {"small": 0.01}}


@pytest.fixture(scope="module", params=["v2", "v1"])
def shared(spark, request):
    groups = {**GROUPS, "cpu": GROUPS["cpu"].model_copy(update={"resources": {"small": 1}})}
    with small_cluster(spark, groups=groups, autoscaler=request.param) as started:
        assert started.status().autoscaler == request.param
        yield started


@pytest.fixture
def cluster(shared):
    yield shared
    for name, group in GROUPS.items():
        shared.scale(0, group=name, force=True)
        shared.adapt(maximum=group.max_workers, group=name)
    settle(shared, 0)


def reported_as_infeasible():
    """What Ray's own warning follows from. Ray 2.61 prints or omits the warning at random."""
    status = ray._private.worker.global_worker.gcs_client.get_cluster_status()
    return GetClusterStatusReply.FromString(status).autoscaling_state.infeasible_resource_requests


def test_tasks_grow_it_from_zero_and_idleness_gives_the_slots_back(spark, cluster, tmp_path):
    latch, began = Latch(tmp_path), time.monotonic()
    before = cluster.usage().groups["cpu"].to_dict()
    results = [latch.task(**ON_CPU_GROUP) for _ in range(3)]
    wait_for(cluster, lambda: len(latch.nodes()) == 2, "tasks on two workers")
    nodes = settle(cluster, 2)
    wait_for(cluster, lambda: events(cluster, "at_maximum"), "the event about the third task")

    status, busy_since = cluster.status(), time.monotonic()
    used = cluster.usage().cpu_seconds_used
    assert (status.resources["CPU"].used, status.resources["CPU"].total) == (2, 2)
    assert (status.slots.total, status.slots.held_by_ray, status.slots.free) == (2, 2, 0)
    assert [(it.count, it.verdict) for it in status.demand] == [(1, "at maximum")]
    assert "at their maximum (cpu: 2)" in str(status)
    heard = list(status.seconds_since_heard.values())
    assert (len(heard), heard) == (3, sorted(heard, reverse=True))
    wait_for(cluster, lambda: cluster.usage().cpu_seconds_used > used + 1, "the use to count")
    assert cluster.usage().cpu_seconds_used - used <= 2 * (time.monotonic() - busy_since) + 0.01
    assert not reported_as_infeasible(), "a task that only waits its turn"

    latch.open()
    assert set(ray.get(results)) == {node.ray_node_id for node in nodes}
    settle(cluster, 0)
    assert active_job_groups(spark) == set()
    assert [ending_of(cluster, node).cause for node in nodes] == ["idle", "idle"]
    assert events(cluster, "resized")[-1].message == "Resized to 0 CPUs."
    assert (len(events(cluster, "at_maximum")), events(cluster, "infeasible")) == (1, [])
    usage = cluster.usage().groups["cpu"]
    used, idle, held, launches = (
        getattr(usage, it) - before[it]
        for it in ("cpu_seconds_used", "idle_seconds", "cpu_seconds_held", "launches")
    )
    assert (launches, usage.peak_workers, idle > 3) == (2, 2, True)
    assert used + idle < held < 2 * (time.monotonic() - began)


def test_an_actor_grows_only_the_group_that_fits_and_holds_its_node_in_a_drain(cluster):
    @ray.remote
    class Resident:
        def ping(self):
            return "here"

    # Autoscaler v1 does not read label selectors.
    by_label = cluster.status().autoscaler == "v2"
    request = {"label_selector": {"tier": "big"}} if by_label else {"resources": {"TPU": 1}}
    actor = Resident.options(num_cpus=1, **request).remote()
    assert ray.get(actor.ping.remote()) == "here"
    (node,) = settle(cluster, 1)
    assert (node.group, cluster.status().slots.held_by_ray) == ("big", 2)
    assert events(cluster, "resized")[-1].message == "Resized to 2 CPUs, 1 TPU."

    # Demand that has no slot waits, says why, and is cancelled when the demand goes.
    group = placement_group([{"small": 1}], strategy="SPREAD")
    (queued,) = wait_for(cluster, lambda: workers(cluster, "held"), "a node that waits")
    assert [it.strategy for it in cluster.status().placement_groups] == ["SPREAD"]
    with pytest.raises(WorkerTimeoutError, match=r"(?s)1 of 2 Ray workers.*1 held"):
        cluster.wait_for_workers(2, timeout=0)
    cluster.scale(0, group="big")
    remove_placement_group(group)
    assert ending_of(cluster, queued).cause == "no longer needed"

    assert [it.node_id for it in workers(cluster, "draining")] == [node.node_id]
    assert workers(cluster, "draining")[0].stays_for == "1 actor Resident"
    assert ray.get(actor.ping.remote()) == "here"
    cluster.scale(0, group="big", force=True)
    ending = ending_of(cluster, node)
    assert (ending.cause, ending.failed) == ("asked for", False)


def test_shrinking_takes_queued_then_idle_nodes_and_lets_work_finish(cluster, tmp_path):
    latch = Latch(tmp_path)
    cluster.scale(3, group="cpu")
    cluster.wait_for_workers(2, timeout=90)
    assert batch_sizes(cluster)[-1] == 3, "a burst asks for all its nodes at once"
    result = latch.task(max_retries=0, **ON_CPU_GROUP)
    (busy,) = wait_for(cluster, latch.nodes, "the task to start")
    wait_for(
        cluster,
        lambda: sorted(bool(it.idle_seconds) for it in workers(cluster)) == [False, True],
        "one busy and one idle worker",
    )
    before = {node.node_id for node in workers(cluster)}

    cluster.scale(2, group="cpu")
    assert {node.node_id for node in settle(cluster, 2)} == before
    cluster.scale(1, group="cpu")
    assert [node.ray_node_id for node in settle(cluster, 1)] == [busy]
    cluster.scale(0, group="cpu")
    assert [node.ray_node_id for node in workers(cluster, "draining")] == [busy]
    latch.open()
    assert ray.get(result) == busy
    settle(cluster, 0)


def reported_version(cluster):
    return int(get_cluster_status(cluster.address).stats.autoscaler_version)


def test_a_restarted_autoscaler_keeps_a_requested_node_and_replaces_it_when_it_dies(cluster):
    request_resources(bundles=[{"small": 1}])
    try:
        (node,) = settle(cluster, 1)
        assert [it.verdict for it in cluster.status().constraints] == ["met"]
        (autoscaler,) = processes_of("head", "autoscaler.monitor")
        autoscaler.kill()
        wait_for(cluster, lambda: events(cluster, "autoscaler_restarted"), "the restart")
        if cluster.status().autoscaler == "v2":
            before = reported_version(cluster)
            wait_for(cluster, lambda: reported_version(cluster) > before, "`ray status` to move on")
        assert ray.get(node_id_task().remote()) == node.ray_node_id

        raylet_of(node.node_id).kill()
        ending = ending_of(cluster, node)
        assert (ending.cause, ending.exit_code, ending.failed) == ("crashed", -9, True)
        assert "raylet.out" in ending.log_tail
        (successor,) = settle(cluster, 1)
        assert int(successor.node_id.split("-")[1]) == int(node.node_id.split("-")[1]) + 1
    finally:
        request_resources(bundles=[])


def test_nothing_is_launched_beside_a_parked_worker_which_ends_when_idle(spark, cluster, tmp_path):
    made = ray.remote(lambda: bytes(1 << 20)).options(max_retries=0, **ON_CPU_GROUP).remote()
    ray.wait([made], fetch_local=False)
    (node,), ended = settle(cluster, 1), len(cluster.status().ended_nodes)
    with all_parked(spark, cluster, tmp_path) as tasks:
        result = node_id_task().remote()
        (demand,) = wait_for(cluster, lambda: cluster.status().demand, "the task to wait")
        # No group has this resource, but the parked node does.
        on_its_host = node_id_task().options(resources={"node:127.0.0.1": 0.01}).remote()
        assert (demand.verdict, "which is parked" in demand.reason) == ("scaling", True)
        time.sleep(1.5)  # a round of the autoscaler
        assert not reported_as_infeasible()
        tasks.let_go(0)
        assert ray.get([result, on_its_host]) == [node.ray_node_id] * 2
        assert (len(workers(cluster, None)), len(cluster.status().ended_nodes)) == (1, ended)
    with all_parked(spark, cluster, tmp_path):
        del made
        assert ending_of(cluster, node).cause == "idle"
        wait_for(cluster, lambda: not processes_of(node.node_id), "its processes to go")


def test_demand_that_no_group_fits_gets_one_warning_with_a_group_that_would(cluster):
    task = node_id_task().options(num_gpus=1, label_selector={"zone": "west"}).remote()
    group = placement_group([{"CPU": 2}] * 2, strategy="STRICT_PACK")
    request_resources(bundles=[{"disk": 1}])
    try:
        wait_for(cluster, lambda: len(events(cluster, "infeasible")) >= 3, "three warnings")
        told = "\n".join(event.message for event in events(cluster, "infeasible"))
        assert "with labels zone=west" in told
        assert "WorkerGroup(cpus=1, gpus=1, labels={'zone': 'west'})" in told
        assert "WorkerGroup(cpus=4)" in told
        assert "WorkerGroup(cpus=1, resources={'disk': 1})" in told
        assert len(cluster.status().infeasible) == len(events(cluster, "infeasible")) == 3
        assert workers(cluster, None) == []
        if cluster.status().autoscaler == "v2":
            wait_for(cluster, reported_as_infeasible, "Ray to be told too")
    finally:
        ray.cancel(task)
        remove_placement_group(group)
        request_resources(bundles=[])
