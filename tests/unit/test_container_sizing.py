"""The arithmetic for YARN and Kubernetes. tests/platforms shows that its sizes survive there."""

import pytest
from hypothesis import given, strategies

from ray_on_spark import ConfigError
from ray_on_spark.config.units import GIB, MIB, parse_size
from ray_on_spark.node import yarn
from ray_on_spark.node.ray_compat import installation
from ray_on_spark.sizing import memory_environment
from tests.support.plans import pasted, plan_for

YARN = {"spark.master": "yarn"}
KUBERNETES = {"spark.master": "k8s://https://kubernetes.default.svc:443"}
OVERHEAD = "spark.executor.memoryOverhead"
SMALL = {"spark.executor.memory": "2g", OVERHEAD: "3g"}
IN_CLUSTER = {"spark.submit.deployMode": "cluster"}


def node_manager(size, **checks):
    told = {"is_enforced": True, "sums_rss": True, "virtual_ratio": None, "jvm_mapped": 0}
    return {"cores": 2, "yarn": told | checks | {"size": size}}


def complaint(*arguments, **settings):
    try:
        return "\n".join(plan_for(*arguments, **settings).warnings)
    except ConfigError as error:
        return str(error)


@pytest.mark.parametrize(
    ("conf", "size"),
    [
        (YARN, "4505m"),
        ({**YARN, OVERHEAD: "10240"}, "14g"),
        ({**YARN, OVERHEAD: "10GB", "spark.yarn.executor.memoryOverhead": "1g"}, "14g"),
        ({**YARN, "spark.yarn.executor.memoryOverhead": "10g"}, "14g"),
        ({**YARN, "spark.executor.memoryOverheadFactor": "2.5"}, "14g"),
        ({**YARN, "spark.yarn.executor.memoryOverheadFactor": "0.1875"}, "4864m"),
        ({**YARN, "spark.kubernetes.memoryOverheadFactor": "0.5"}, "4505m"),
        ({**KUBERNETES, "spark.kubernetes.memoryOverheadFactor": "0.5"}, "6g"),
        ({**KUBERNETES, "spark.executor.minMemoryOverhead": "1g"}, "5g"),
        (
            {**YARN, "spark.memory.offHeap.enabled": "true", "spark.memory.offHeap.size": "1g"},
            "5529m",
        ),
    ],
)
def test_a_containers_size_is_worked_out_as_spark_does(conf, size):
    assert plan_for(conf).executors_container.size == parse_size(size)


def test_what_the_platform_says_of_the_size_beats_the_settings():
    assert plan_for(YARN, host=node_manager(8 * GIB)).executors_container.size == 8 * GIB
    smaller = plan_for(KUBERNETES | SMALL, host={"cgroup_limit": 4 * GIB})
    assert smaller.executors_container.size == 4 * GIB


@pytest.mark.parametrize(
    ("conf", "host", "cores"),
    [
        (KUBERNETES, {"shared_memory": 64 * MIB}, 1),
        (KUBERNETES, {"shared_memory": 64 * MIB}, 2),
        (YARN, {}, 1),
        (YARN, node_manager(5 * GIB, sums_rss=False), 2),
    ],
)
def test_three_gigabytes_of_overhead_are_put_to_use(conf, host, cores):
    shape = plan_for(conf | SMALL, host=host, cores=cores).groups["worker"].shape
    assert shape.memory >= GIB
    assert shape.object_store_memory >= 300 * MIB


def test_an_untested_ray_gets_room_for_services_that_are_not_preforked(monkeypatch):
    def offered():
        shape = plan_for(KUBERNETES | SMALL).groups["worker"].shape
        return (shape.memory + shape.object_store_memory) / MIB

    usual = offered()
    monkeypatch.setattr(installation, "release", lambda: (2, 999))
    assert usual - offered() == pytest.approx(60, abs=1)


@given(
    platform=strategies.sampled_from(["kubernetes", "yarn", "yarn with the virtual check"]),
    heap=strategies.integers(1, 40),
    cores=strategies.integers(1, 16),
    is_in_cluster=strategies.booleans(),
    settings=strategies.fixed_dictionaries(
        {},
        optional={
            "cpus": strategies.just(1),
            "memory": strategies.sampled_from(["600m", "9g"]),
            "object_store_memory": strategies.sampled_from(["100m", "2g"]),
            "head_cpus": strategies.just(2),
            "dashboard": strategies.just(False),
        },
    ),
)
def test_one_paste_fixes_a_default_container(platform, heap, cores, is_in_cluster, settings):
    def complaint_with(conf):
        def host(role, heap):
            if platform == "yarn" or (role == "driver" and not is_in_cluster):
                return {}
            if platform == "kubernetes":
                has_volume = any(f"{role}.volumes" in key for key in conf)
                return {} if has_volume else {"shared_memory": 64 * MIB}
            overhead = parse_size(conf.get(f"spark.{role}.memoryOverhead", "384m"))
            return node_manager(heap * GIB + overhead, virtual_ratio=2.1)

        hosts = {"host": host("executor", heap), "driver": host("driver", 1)}
        return complaint(conf, cores=cores, **hosts, **settings)

    conf = (KUBERNETES if platform == "kubernetes" else YARN) | {
        "spark.executor.memory": f"{heap}g"
    }
    conf |= IN_CLUSTER if is_in_cluster else {}
    fix = pasted(complaint_with(conf))
    assert OVERHEAD in fix
    assert ("spark.driver.memoryOverhead" in fix) == is_in_cluster
    assert complaint_with(conf | fix) == ""


def test_of_several_groups_the_one_that_needs_most_sets_the_fix():
    groups = {"a": {"memory": "6g", "max_workers": 1}, "b": {"memory": "2g", "max_workers": 1}}
    fix = pasted(complaint(KUBERNETES | SMALL, groups=groups))
    assert complaint(KUBERNETES | SMALL | fix, groups=groups) == ""


def test_only_what_is_sure_to_be_killed_is_refused():
    (warning,) = plan_for(YARN).warnings
    assert "may be killed under load. Its tasks get only 64 MiB" in warning
    with pytest.raises(ConfigError, match="killed above 3 GiB"):
        plan_for(YARN | SMALL, memory="4g")
    with pytest.raises(ConfigError, match="The head does not fit in the driver's container"):
        plan_for(YARN | SMALL | IN_CLUSTER)
    with pytest.raises(ConfigError, match="virtual memory"):
        plan_for(
            YARN | {"spark.executor.memory": "1g"}, host=node_manager(1408 * MIB, virtual_ratio=2.1)
        )
    unchecked = node_manager(1408 * MIB, is_enforced=False)
    assert "The head" in plan_for(YARN | SMALL | IN_CLUSTER, driver=unchecked).warnings[0]


@pytest.mark.parametrize("conf", [IN_CLUSTER, {"spark.kubernetes.submitInDriver": "true"}])
def test_the_head_gets_what_the_drivers_container_has_left(conf):
    conf = KUBERNETES | SMALL | conf | {"spark.driver.memoryOverhead": "2560m"}
    head = plan_for(conf).head
    assert 300 * MIB < head.memory + head.object_store_memory < GIB
    assert plan_for(conf, dashboard=False).head.memory > head.memory


def test_a_notebooks_pod_is_told_its_size_and_no_spark_setting():
    (warning,) = plan_for(KUBERNETES | SMALL, driver={"cgroup_limit": 2 * GIB}).warnings
    assert warning.endswith("Give that container 3.2 GiB.")


STOCK = {"pmem-check-enabled": "true", "vmem-check-enabled": "true", "vmem-pmem-ratio": "2.1"}
ENFORCED = {"resource.memory.enforced": "true"}


@pytest.mark.parametrize(
    ("version", "settings", "expected"),
    [
        ("2.10.1-amzn-4", {}, (True, True, 2.1)),
        ("3.2.2", ENFORCED, (True, True, 2.1)),
        ("3.3.6", ENFORCED, (False, False, None)),
        ("3.3.6", {"resource.memory.enforced": "false"}, (True, True, 2.1)),
        ("3.3.6", ENFORCED | {"resource.memory.enabled": "true"}, (True, False, None)),
        ("3.2.2", {"vmem-check-enabled": "FALSE "}, (True, True, None)),
        (
            "3.2.2",
            {"container-monitor.procfs-tree.smaps-based-rss.enabled": "true"},
            (True, False, 2.1),
        ),
    ],
)
def test_a_node_managers_checks_follow_from_its_release_and_settings(version, settings, expected):
    conf = {f"yarn.nodemanager.{name}": value for name, value in (STOCK | settings).items()}
    assert tuple(yarn.checks(conf, version).values()) == expected


def test_recovery_mode_is_kept_off_for_wide_workers_unless_the_user_wants_it():
    setting = "spark.kubernetes.allocation.recoveryMode.enabled"
    roomy = KUBERNETES | {OVERHEAD: "8g"}
    assert plan_for(roomy).spark_settings == {setting: "false"}
    assert plan_for(roomy, cpus=1).spark_settings == plan_for(YARN).spark_settings == {}
    wanted = plan_for(roomy | {setting: "true"})
    assert (wanted.groups["worker"].shape.cpus, wanted.spark_settings, wanted.warnings) == (
        1,
        {},
        (),
    )
    assert pasted(complaint(roomy | {setting: "true"}, cpus=4)) == {setting: "false"}


@pytest.mark.parametrize("conf", [{}, KUBERNETES | {OVERHEAD: "16g"}])
@pytest.mark.parametrize("shared", [64 * MIB, GIB, 4 * GIB])
def test_the_stores_that_are_left_in_shared_memory_fit_it_together(conf, shared):
    shape = plan_for(conf, host={"shared_memory": shared}, cpus=1).groups["worker"].shape
    assert shape.is_store_on_disk == (4 * shape.object_store_memory > shared) == (shared <= GIB)


def test_where_nothing_is_killed_nothing_is_refused_or_made_useless():
    hosts = {"host": node_manager(4608 * MIB, is_enforced=False, sums_rss=False)}
    hosts["driver"] = node_manager(1408 * MIB, is_enforced=False, sums_rss=False)
    plan = plan_for(YARN | IN_CLUSTER, head_object_store_memory="1g", **hosts)
    assert plan.groups["worker"].shape.memory == 512 * MIB
    assert "killed" not in plan.warnings[0] and OVERHEAD in pasted(plan.warnings[0])


def test_a_notebook_whose_heap_could_outgrow_its_pod_is_only_warned():
    conf = KUBERNETES | SMALL | {"spark.driver.memory": "8g"}
    assert "Give that container" in plan_for(conf, driver={"cgroup_limit": 6 * GIB}).warnings[0]


def test_a_global_head_takes_its_containers_cores_and_not_its_hosts():
    conf = YARN | SMALL | {"spark.driver.cores": "2", "spark.driver.memoryOverhead": "6g"}
    assert plan_for(conf | IN_CLUSTER, is_global=True).head.cpus == 2
    assert plan_for(conf, is_global=True).head.cpus == 64


def test_the_plan_says_when_it_had_to_guess_yarns_checks():
    assert "could not be asked" in str(plan_for(YARN))
    assert "could not be asked" not in str(plan_for(YARN, host=node_manager(8 * GIB)))


def test_a_variable_that_the_user_has_set_stands():
    plan = plan_for(YARN | SMALL)
    node = plan.executors_container, plan.groups["worker"].shape
    assert memory_environment.for_node(*node, but=[])["RAY_max_io_workers"] == "1"
    assert "RAY_max_io_workers" not in memory_environment.for_node(
        *node, but=["RAY_max_io_workers"]
    )


EMR_SERVERLESS = {"spark.master": "custom:emr-serverless", "spark.executor.memory": "14g"}
ROOMY = {OVERHEAD: "12g"}
GPUS = {"spark.executor.resource.gpu.amount": "2"}


@pytest.mark.parametrize("master", ["custom:emr-serverless", "mesos://master:5050"])
@pytest.mark.parametrize("dynamic", ["true", "false"])
@pytest.mark.parametrize(("task_cpus", "cpus", "workers"), [(1, None, 8), (4, None, 2), (4, 2, 2)])
def test_an_unknown_master_gets_no_resource_profile(master, dynamic, task_cpus, cpus, workers):
    conf = {
        "spark.master": master,
        "spark.dynamicAllocation.enabled": dynamic,
        "spark.task.cpus": str(task_cpus),
    }
    group = plan_for(conf | ROOMY, cpus=cpus).groups["worker"]
    assert (group.task_shape, group.narrow_claim, group.tasks) == (None, None, 1)
    assert (group.min_workers, group.shape.cpus) == (workers, cpus or task_cpus)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [({"cpus": 4}, "spark.task.cpus=4"), ({"gpus": 1}, "spark.task.resource.gpu.amount=1")],
)
def test_under_an_unknown_master_a_worker_wider_than_a_task_is_refused_with_the_fix(settings, fix):
    conf = EMR_SERVERLESS | ROOMY | GPUS
    with pytest.raises(ConfigError, match=f"custom:emr-serverless.*set {fix}"):
        plan_for(conf, **settings)
    assert plan_for(conf | dict([fix.split("=")]), **settings).groups["worker"].task_shape is None


def test_under_an_unknown_master_ray_lives_in_the_overhead():
    host = {"memory": 16 * GIB, "cores": 4}
    plan = plan_for(EMR_SERVERLESS, host=host)
    shape = plan.groups["worker"].shape
    assert 4 * (shape.memory + shape.object_store_memory) < 2 * GIB
    assert not plan_for(EMR_SERVERLESS | pasted("\n".join(plan.warnings))).warnings
    assert plan.warnings


def test_under_an_unknown_master_the_head_is_fitted_to_the_drivers_container():
    in_cluster = plan_for(EMR_SERVERLESS | IN_CLUSTER | {"spark.driver.memoryOverhead": "4g"})
    in_a_cgroup = plan_for(EMR_SERVERLESS, driver={"cgroup_limit": 6 * GIB})
    assert [it.drivers_container.size for it in (in_cluster, in_a_cgroup)] == [5 * GIB, 6 * GIB]
