"""A close that follows Ray's error about a dead node waits for the cause, and no other does."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.exceptions import LocalRayletDiedError, NodeDiedError

from ray_on_spark.driver.ray_session import DriverConnection


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.delattr(sys, "last_value", raising=False)
    cluster = mock.Mock(**{"lifetime.failed": False})
    cluster.registry.nodes.return_value = [SimpleNamespace(ray_node_id=it) for it in ("a1", "b2")]
    cluster.close = DriverConnection("name", "address", cluster).wait_for_cause_of_error
    return cluster


def close_during(cluster, error):
    with contextlib.suppress(type(error)), contextlib.ExitStack() as block:
        block.callback(cluster.close)
        raise error


def test_it_waits_until_the_worker_that_the_error_names_has_ended(cluster):
    error = RuntimeError("the user's own")
    error.__cause__ = NodeDiedError("Node b2 is dead.")
    close_during(cluster, error)
    has_ended = cluster.registry.wait_for.call_args.args[0]
    assert not has_ended()
    cluster.registry.nodes.return_value.pop()
    assert has_ended()


def test_it_waits_for_the_head_also_at_the_exit_after_an_uncaught_error(cluster, monkeypatch):
    monkeypatch.setattr(sys, "last_value", LocalRayletDiedError(), raising=False)
    cluster.close()
    cluster.head.wait_for_exit.assert_called_once()


def test_any_other_close_waits_for_nothing(cluster):
    cluster.close()
    close_during(cluster, ValueError("b2"))
    assert not (cluster.registry.wait_for.called or cluster.head.wait_for_exit.called)


def test_an_error_from_before_the_start_is_not_waited_for(cluster, monkeypatch):
    monkeypatch.setattr(sys, "last_value", LocalRayletDiedError(), raising=False)
    DriverConnection("name", "address", cluster).wait_for_cause_of_error()
    assert not cluster.head.wait_for_exit.called
