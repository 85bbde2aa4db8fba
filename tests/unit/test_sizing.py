"""Plans for hosts that Ray shares with Spark. test_container_sizing.py has the containers."""

import re
import sys

import pytest

from ray_on_spark import ConfigError
from ray_on_spark.config.units import GIB, MIB
from ray_on_spark.node.environment import visible_devices
from ray_on_spark.node.host import cgroup_memory_limit, facts
from ray_on_spark_server.nodes import Claim
from ray_on_spark_server.spark.jobs import TaskShape
from tests.support.plans import plan_for

YARN = {"spark.master": "yarn"}


def rays_memory(plan):
    shape = plan.groups["worker"].shape
    return pytest.approx(shape.memory + shape.object_store_memory, abs=2 * MIB)


@pytest.mark.parametrize(
    ("conf", "room"),
    [({}, None), ({"spark.cores.max": "12"}, None), ({"spark.cores.max": "8"}, 2), (YARN, 2)],
)
def test_the_room_for_workers_is_unknown_while_more_executors_may_join(conf, room):
    assert plan_for(conf).groups["worker"].room == room


@pytest.mark.parametrize("text", ["120", "120s", "2MIN", " 2m ", "120000ms", "120000000us"])
def test_the_executors_idle_timeout_is_read_as_spark_reads_it(text):
    conf = {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.executorIdleTimeout": text,
    }
    assert plan_for(conf).executor_idle_timeout == 120


@pytest.mark.parametrize(
    ("bound", "most"), [({}, 100), ({"spark.dynamicAllocation.maxExecutors": "5"}, 20)]
)
def test_under_dynamic_allocation_a_cluster_starts_at_sparks_size_and_may_grow(bound, most):
    group = plan_for({"spark.dynamicAllocation.enabled": "true", **bound}).groups["worker"]
    assert (group.min_workers, group.max_workers) == (8, most)


def test_with_no_settings_each_executor_gets_one_worker_and_the_head_no_cpus():
    plan = plan_for()
    group = plan.groups["worker"]
    assert (group.min_workers, group.max_workers, group.task_shape) == (2, 2, TaskShape(4, 0))
    assert (plan.head.cpus, plan.head.gpus, plan.warnings) == (0, 0, ())


@pytest.mark.parametrize(
    ("conf", "site", "expected"),
    [
        ({}, {}, 196 * GIB),
        ({}, {"hosts": "aab"}, 96 * GIB),
        ({}, {"host": {"cgroup_limit": 10 * GIB}}, 4 * GIB),
        (
            {"spark.memory.offHeap.enabled": "true", "spark.memory.offHeap.size": "6g"},
            {},
            190 * GIB,
        ),
    ],
)
def test_memory_follows_the_grant_and_not_the_host(conf, site, expected):
    assert rays_memory(plan_for(conf, **site)) == expected


@pytest.mark.parametrize(
    ("task_cpus", "cpus", "slots", "narrow"),
    [
        ("0.5", 1, 2, Claim(2)),
        ("0.1", 4, 40, Claim(40)),
        ("0.3", 4, 13, Claim(4, TaskShape(1, 0))),
        ("1.5", 2, 2, Claim(2, TaskShape(1, 0))),
    ],
)
def test_a_worker_holds_whole_cores_beside_fractional_tasks(task_cpus, cpus, slots, narrow):
    group = plan_for({"spark.task.cpus": task_cpus}, cpus=cpus).groups["worker"]
    assert (group.task_shape, group.slots, group.narrow_claim) == (
        TaskShape(cpus, 0),
        slots,
        narrow,
    )
    assert group.max_workers >= 2


def test_workers_on_one_executor_share_its_memory_and_count_task_cpus():
    plan = plan_for({"spark.task.cpus": "2"}, cpus=2)
    group = plan.groups["worker"]
    assert (group.max_workers, group.slots, group.task_shape) == (4, 1, None)
    assert rays_memory(plan) == 98 * GIB


def test_a_shared_memory_too_small_to_be_useful_does_not_shrink_the_store():
    tiny, small = (plan_for(host={"shared_memory": it}) for it in (64 * MIB, 5 * GIB))
    assert rays_memory(tiny) == 196 * GIB
    assert tiny.groups["worker"].shape.object_store_memory > 50 * GIB
    assert "keep it on disk" in tiny.warnings[0]
    assert (small.groups["worker"].shape.object_store_memory, small.warnings) == (4 * GIB, ())


@pytest.mark.parametrize("limit", [{"memory": 25 * GIB}, {"cgroup_limit": 25 * GIB}])
@pytest.mark.parametrize("heap", ["11g", "20g", "24g"])
@pytest.mark.parametrize("settings", [{}, {"cpus": 1}, {"memory": "10g"}, {"memory": "14g"}])
def test_beside_a_heap_that_takes_most_of_the_host_one_warning_has_the_fix(limit, heap, settings):
    def plan_with(size):
        return plan_for({"spark.executor.memory": size}, hosts="a", host=limit, **settings)

    plan = plan_with(heap)
    group, (warning,) = plan.groups["worker"], plan.warnings
    incumbents = 0.8 * 25 * GIB / group.max_workers
    assert group.shape.memory >= 0.7 * incumbents / 2
    assert group.shape.object_store_memory >= 0.3 * incumbents / 2

    safe = plan_with(re.fullmatch(r".* set spark\.executor\.memory=(\w+)\.", warning)[1])
    assert safe.warnings == ()
    assert safe.groups["worker"].shape.memory >= group.shape.memory


def test_sizes_that_fit_beside_a_large_heap_need_no_warning():
    settings = {"memory": "2g", "object_store_memory": "1g", "host": {"memory": 25 * GIB}}
    assert plan_for({"spark.executor.memory": "16g"}, **settings).warnings == ()


@pytest.mark.parametrize(
    ("conf", "settings", "told"),
    [
        ({"spark.master": "local[4]"}, {"host": {"memory": 4 * GIB}}, "fewer and wider workers"),
        ({}, {"host": {"memory": 4 * GIB}, "cpus": 1}, "fewer and wider workers"),
        ({}, {"memory": "64m"}, "Raise memory="),
        ({}, {"object_store_memory": "196g"}, "Lower object_store_memory="),
        ({}, {"memory": "196g"}, "75 MiB left for its object store"),
    ],
)
def test_no_worker_too_small_to_be_useful_is_planned_in_silence(conf, settings, told):
    assert [it for it in plan_for(conf, **settings).warnings if "has only" in it and told in it]


def test_a_size_is_refused_only_against_an_enforced_limit():
    plan = plan_for(memory="400g")
    assert plan.groups["worker"].shape.memory == 400 * GIB
    assert "its host may run out" in plan.warnings[0]
    with pytest.raises(ConfigError, match="killed above 10 GiB"):
        plan_for(host={"cgroup_limit": 10 * GIB}, memory="11g")


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"cpus": 5}, r"needs 5 CPUs, but an executor has 4.*spark.executor.cores=5"),
        ({"gpus": 1}, "set spark.executor.resource.gpu.amount=1"),
        ({"reserve_for_spark": 8}, "leaves Ray none of Spark's 8 slots"),
        ({"host": {"address_space_limit": GIB}}, "Unset spark.executor.pyspark.memory"),
        ({"max_workers": 1, "groups": {"a": {"max_workers": 2}}}, "minimums add up to 2"),
    ],
)
def test_what_cannot_work_is_refused_with_the_setting_to_change(settings, told):
    with pytest.raises(ConfigError, match=told):
        plan_for(**settings)


def test_sparks_kill_of_quiet_python_tasks_is_refused_by_name():
    timeout, kill = (
        f"spark.python.worker.{it}" for it in ("idleTimeoutSeconds", "killOnIdleTimeout")
    )
    with pytest.raises(ConfigError, match=f"{timeout}.*Set {kill}=false"):
        plan_for({timeout: "20", kill: "true"})
    assert plan_for({timeout: "20"}) == plan_for({timeout: "0s", kill: "true"}) == plan_for()


@pytest.mark.parametrize(("amount", "profile"), [("0.25", True), ("1", False), ("2", True)])
def test_a_worker_takes_whole_gpus_whatever_a_task_takes(amount, profile):
    conf = {"spark.executor.resource.gpu.amount": "2", "spark.task.resource.gpu.amount": amount}
    group = plan_for(conf, cpus=1, gpus=1).groups["worker"]
    assert (group.max_workers, group.task_shape) == (4, TaskShape(1, 1) if profile else None)


@pytest.mark.parametrize(
    ("addresses", "before", "after"),
    [
        (["1"], None, "1"),
        (["1"], "4,6", "6"),
        (["MIG-a", "GPU-b"], "0", "MIG-a,GPU-b"),
        ([], "0", ""),
    ],
)
def test_a_worker_sees_just_its_devices(addresses, before, after):
    assert visible_devices(addresses, before) == after


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/box", {"pod/memory.max": "1000", "pod/box/memory.max": "max"}),
        ("3:cpu:/x\n4:memory:/yarn/box", {"memory/yarn/box/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_tightest_cgroup_limit_is_found(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_memory_limit(tmp_path) == 1000


def test_the_incumbents_variables_override_what_a_host_has(monkeypatch):
    told = {"CPU_CORES": 3, "GPU_NUM": 2, "PHYSICAL_MEMORY_BYTES": GIB, "SHARED_MEMORY_BYTES": MIB}
    for name, value in told.items():
        monkeypatch.setenv(f"RAY_ON_SPARK_WORKER_{name}", str(value))
    found = facts("WORKER")
    keys = ("told_cores", "told_gpus", "memory", "shared_memory")
    assert [found[key] for key in keys] == list(told.values())
    plan = plan_for(host={"told_cores": 3})
    assert plan.groups["worker"].shape.cpus == 3


@pytest.fixture
def mac(monkeypatch):
    """What the probe would find on one with 24 GiB."""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        found = facts("WORKER")
    return found | {"memory": 24 * GIB, "shared_memory": 24 * GIB, "cgroup_limit": None}


def plan_on(host, **settings):
    conf = {"spark.master": "local[4]"}
    return plan_for(conf, "a", host, host, is_global=True, cpus=4, **settings)


def test_on_macos_a_default_store_is_within_rays_limit_and_tasks_get_the_rest(mac):
    plan = plan_on(mac)
    stores = [it.object_store_memory for it in (plan.head, plan.groups["worker"].shape)]
    assert (stores, plan.warnings) == ([2 * GIB, 2 * GIB], ())
    assert rays_memory(plan) == 0.8 * 24 * GIB - GIB


@pytest.mark.parametrize("setting", ["object_store_memory", "head_object_store_memory"])
def test_on_macos_a_larger_store_that_is_given_stands_with_a_warning(mac, setting):
    (warning,) = plan_on(mac, **{setting: "3g"}).warnings
    assert "object store, and on macOS Ray is slow" in warning
    assert not plan_on(mac, **{setting: "2g"}).warnings
