import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_on_spark.autoscaler import provider as provider_module
from ray_on_spark.autoscaler.provider import SparkNodeProvider
from ray_on_spark_server.http.client import JobServerError
from tests.support.job_server import SECRET, job_server

WORKER = {"ray-user-node-type": "worker"}


def provider_of(server, folder):
    (folder / "secret").write_text(SECRET)
    return SparkNodeProvider({"job_server_url": server.url, "secret_file": folder / "secret"}, "c")


def test_a_new_provider_sees_what_the_last_one_made(tmp_path):
    with job_server() as server:
        provider_of(server, tmp_path).create_node({}, WORKER, 2)
        provider = provider_of(server, tmp_path)
        assert provider.non_terminated_nodes({}) == ["head", "worker-1", "worker-2"]
        provider.terminate_nodes(["worker-1", "worker-1", "never-heard-of"])
        assert provider.non_terminated_nodes({"ray-node-type": "worker"}) == ["worker-2"]
        assert (provider.is_terminated("worker-1"), provider.is_running("worker-2")) == (
            True,
            False,
        )
    with pytest.raises(JobServerError, match="No answer"):
        provider.non_terminated_nodes({})


def test_a_node_that_ends_between_two_ticks_is_still_listed_once(tmp_path):
    with job_server() as server:
        provider = provider_of(server, tmp_path)
        provider.create_node({}, WORKER, 1)
        server.registry.remove("worker-1")
        assert provider.non_terminated_nodes({}) == ["head", "worker-1"]
        assert provider.non_terminated_nodes({}) == ["head"]


def test_a_failed_create_gives_the_cause_and_then_backs_off(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(provider_module.time, "sleep", waits.append)
    with job_server(max_nodes=1) as server:
        provider = provider_of(server, tmp_path)
        for _ in range(4):
            with pytest.raises(NodeLaunchException) as failure:
                provider.create_node({}, WORKER, 2)
        monkeypatch.undo()
    assert "2 more would pass its maximum of 1" in failure.value.description
    assert [it for it in waits if it > 1] == pytest.approx([2, 4], abs=0.9)
