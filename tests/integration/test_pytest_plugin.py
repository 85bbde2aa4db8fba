"""The plugin, in projects of its own."""

import sys

import pytest

from tests.support.leaks import nothing_left

OWN_SPARK = """
import pytest
from pyspark.sql import SparkSession

@pytest.fixture(scope="session")
def spark():
    session = SparkSession.builder.master("local[2]").appName("the project's").getOrCreate()
    yield session
    session.stop()
"""
SHARED_AND_FACTORY = """
import ray
from pyspark.sql import SparkSession

def test_shared(ray_cluster):
    assert ray.cluster_resources()["CPU"] == 2  # the flag beats the ini
    assert ray.cluster_resources()["disk"] == 1  # from the file
    assert SparkSession.active().sparkContext.appName == "the project's"

def test_other_shape(ray_cluster, ray_cluster_factory):
    own = ray_cluster_factory(cpus=1, resources={"tape": 1})
    assert ray.get_runtime_context().gcs_address == own.address != ray_cluster.address
    assert ray.cluster_resources()["tape"] == 1

def test_shared_is_back(ray_cluster):
    assert ray.get(ray.remote(num_cpus=2)(lambda: 1).remote()) == "a planned failure"

def test_closes_it(ray_cluster):
    ray_cluster.close()

def test_comes_too_late(ray_cluster):
    pass
"""


@pytest.mark.slow
def test_it_uses_the_projects_spark_sets_the_shared_cluster_aside_and_shows_logs(
    pytester, monkeypatch
):
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    pytester.makeconftest(OWN_SPARK)
    pytester.makepyfile(SHARED_AND_FACTORY)
    pytester.makefile(".yaml", ray="resources: {disk: 1}")
    pytester.makeini("[pytest]\nray_cluster_cpus = 1\nray_cluster_config = ray.yaml")
    with nothing_left(within=15):
        result = pytester.runpytest_subprocess("--ray-cluster-cpus=2")
    result.assert_outcomes(passed=3, failed=2)
    result.stdout.fnmatch_lines(
        ["*assert 1 == 'a planned failure'*", "*Captured Ray log worker-2*"]
    )
    result.stdout.fnmatch_lines(["*It was closed*needs ray_cluster_factory*"])
    result.stdout.no_fnmatch_line("*state-dump*")


@pytest.mark.slow
def test_each_xdist_worker_gets_a_local_spark_and_a_cluster(pytester):
    pytester.makepyfile("""
        import os, pathlib, ray

        def test_it(ray_cluster):
            task = ray.remote(lambda: 1)
            assert ray.get(task.remote()) == 1
            pathlib.Path(f"used-{ray_cluster.name}").touch()
    """)
    with nothing_left(within=15):
        pytester.runpytest_subprocess("-n2", "--dist=each").assert_outcomes(passed=2)
    assert len(list(pytester.path.glob("used-*"))) == 2


def test_a_project_that_uses_no_fixture_of_it_imports_nothing_heavy(pytester):
    pytester.makepyfile("""
        import sys

        def test_it():
            assert "ray_on_spark.pytest_plugin" in sys.modules
            assert not {"ray", "pyspark", "flask", "pydantic"} & sys.modules.keys()
    """)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
