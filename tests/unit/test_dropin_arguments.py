import inspect
import re
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import ray.util.spark

import ray_on_spark
from ray_on_spark import (
    ConfigError,
    StartupError,
    dropin,
    setup_global_ray_cluster,
    setup_ray_cluster,
)

# The one difference in the signatures that docs/migration.md lists.
OUR_DEFAULTS = {"autoscale_upscaling_speed": None}


@pytest.mark.parametrize(
    "name", ["setup_ray_cluster", "setup_global_ray_cluster", "shutdown_ray_cluster"]
)
def test_signatures_match_the_installed_rays(name):
    def parameters(module):
        return inspect.signature(getattr(module, name)).parameters.values()

    theirs = [
        (p.name, p.kind, OUR_DEFAULTS.get(p.name, p.default)) for p in parameters(ray.util.spark)
    ]
    assert [(p.name, p.kind, p.default) for p in parameters(ray_on_spark)] == theirs
    assert ray_on_spark.MAX_NUM_WORKER_NODES == ray.util.spark.MAX_NUM_WORKER_NODES


@pytest.fixture
def config_as_address(monkeypatch):
    def launch(spark, config, mode):
        addresses = SimpleNamespace(gcs=config, client=None)
        return SimpleNamespace(runtime=SimpleNamespace(addresses=addresses))

    monkeypatch.setattr(dropin, "launch", launch)


def test_old_names_and_the_log_variable_reach_the_config(config_as_address, monkeypatch):
    monkeypatch.setenv("RAY_ON_SPARK_COLLECT_LOG_TO_PATH", "/logs")
    with pytest.warns(DeprecationWarning, match="_per_node is deprecated"):
        config, _ = setup_ray_cluster(max_worker_nodes=1, num_cpus_per_node=4, num_gpus_per_node=2)
    assert (config.cpus, config.gpus, config.collect_log_to_path) == (4, 2, "/logs")


def test_variables_and_a_file_give_what_the_arguments_do_not(
    config_as_address, monkeypatch, tmp_path
):
    (tmp_path / "ray.yaml").write_text("reserve_for_spark: 2\nmax_workers: 7\nidle_timeout: 5m")
    monkeypatch.setenv("RAY_ON_SPARK_CONFIG", str(tmp_path / "ray.yaml"))
    monkeypatch.setenv("RAY_ON_SPARK_LEND_TO_SPARK", "false")
    monkeypatch.setenv("RAY_ON_SPARK_HEAD_HOST", "10.0.0.1")
    config, _ = setup_ray_cluster(max_worker_nodes=3)
    assert (config.lend_to_spark, config.head_host, config.reserve_for_spark) == (
        False,
        "10.0.0.1",
        2,
    )
    assert (config.max_workers, config.idle_timeout) == (3, 300)
    config, _ = setup_ray_cluster(max_worker_nodes=-1, autoscale_idle_timeout_minutes=1.0)
    assert (config.max_workers, config.idle_timeout) == (None, 60)
    monkeypatch.setenv("RAY_ON_SPARK_CPUS", "many")
    with pytest.raises(ConfigError, match=r"^RAY_ON_SPARK_CPUS: cpus: "):
        setup_ray_cluster(max_worker_nodes=3)


def test_the_heads_sizes_may_be_options_and_numbers_may_be_numpys(config_as_address):
    config, _ = setup_ray_cluster(
        max_worker_nodes=np.int64(2),
        memory_worker_node=np.int64(1 << 30),
        head_node_options={"object_store_memory": 1 << 30, "memory": 2e9},
    )
    assert (config.max_workers, config.memory) == (2, 1 << 30)
    assert (config.head_object_store_memory, config.head_memory) == (1 << 30, 2 * 10**9)


@pytest.mark.parametrize(
    ("setup", "advice", "note"),
    [
        (setup_ray_cluster, "Pass temp_root= with", "temp_root is the argument ray_temp_root_dir"),
        (
            setup_global_ray_cluster,
            "Pass temp_root= with",
            "temp_root is the environment variable RAY_ON_SPARK_TEMP_ROOT",
        ),
        (
            setup_ray_cluster,
            "Lower cpus=, or raise startup_timeout.",
            "cpus is the argument num_cpus_worker_node, and "
            "startup_timeout is the environment variable RAY_ON_SPARK_STARTUP_TIMEOUT",
        ),
        (setup_ray_cluster, "Set spark.executor.memory=9g for more memory.", None),
        (setup_ray_cluster, "It died.\n--- raylet.out\n memory=1 max_workers", None),
    ],
)
def test_a_failed_start_says_how_to_give_the_settings_that_it_names(
    setup, advice, note, monkeypatch
):
    monkeypatch.setattr(dropin, "launch", mock.Mock(side_effect=StartupError(advice)))
    with pytest.raises(StartupError) as raised:
        setup(max_worker_nodes=1)
    assert str(raised.value) == (f"{advice}\nIn this function, {note}." if note else advice)


def test_every_argument_reaches_the_config(config_as_address, caplog):
    config, _ = setup_ray_cluster(
        max_worker_nodes=9,
        min_worker_nodes=0,
        num_cpus_worker_node=4,
        num_cpus_head_node=3,
        num_gpus_worker_node=2,
        num_gpus_head_node=1,
        memory_worker_node=5 << 30,
        memory_head_node=6 << 30,
        object_store_memory_worker_node=7 << 30,
        object_store_memory_head_node=1,
        head_node_options={"dashboard_host": "0.0.0.0", "dashboard_port": 8265},
        worker_node_options={"resources": {"disk": 1}},
        ray_temp_root_dir="/scratch",
        collect_log_to_path="/logs",
        autoscale_upscaling_speed=0.5,
        autoscale_idle_timeout_minutes=0.25,
    )
    assert config.model_dump(exclude_defaults=True) == {
        "max_workers": 9,
        "min_workers": 0,
        "cpus": 4,
        "head_cpus": 3,
        "gpus": 2,
        "head_gpus": 1,
        "memory": 5 << 30,
        "head_memory": 6 << 30,
        "object_store_memory": 7 << 30,
        "head_object_store_memory": 75 << 20,
        "dashboard_host": "0.0.0.0",
        "head_node_options": {"dashboard_port": 8265},
        "resources": {"disk": 1},
        "temp_root": "/scratch",
        "collect_log_to_path": "/logs",
        "upscaling_speed": 0.5,
        "idle_timeout": 15,
        "startup_timeout": 120,
    }
    (warning,) = caplog.messages
    assert re.fullmatch("object_store_memory_head_node is 1 bytes, .* gets 75 MiB.", warning)


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (
            {"num_worker_nodes": 2, "autoscale": True, "num_cpus_worker_node": 4},
            "setup_ray_cluster(max_worker_nodes=2, min_worker_nodes=0, num_cpus_worker_node=4)",
        ),
        ({"max_worker_nodes": 1, "num_cpu_worker_node": 1}, "Did you mean 'num_cpus_worker_node'"),
        (
            {"max_worker_nodes": 1, "min_worker_nodes": 2},
            "min_worker_nodes=2 is above max_worker_nodes=1",
        ),
        ({"max_worker_nodes": -1, "min_worker_nodes": 1}, "Leave out min_worker_nodes"),
        ({"max_worker_nodes": 1, "num_cpus_worker_node": 0}, "num_cpus_worker_node: "),
        ({"max_worker_nodes": 1, "head_host": "a"}, "variable RAY_ON_SPARK_HEAD_HOST instead"),
        ({"max_worker_nodes": 1, "cpus": 1}, "argument num_cpus_worker_node instead"),
    ],
)
def test_mistakes_are_told_in_the_drop_ins_words(arguments, told):
    with pytest.raises(ConfigError, match=re.escape(told)):
        setup_ray_cluster(**arguments)
