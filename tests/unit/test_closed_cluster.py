"""What a close interrupts, with stand-ins for the driver's node and for a Ray Client session."""

from concurrent.futures import Future, ThreadPoolExecutor
from unittest import mock

import pytest
import ray
from ray._private import auto_init_hook
from ray._private.worker import global_worker
from ray.util.client.common import ClientObjectRef

from ray_on_spark import ClusterClosedError
from ray_on_spark.driver.patches import closed_cluster


@pytest.fixture
def close(monkeypatch):
    for name in ("node", "core_worker"):
        monkeypatch.setattr(global_worker, name, mock.Mock(), raising=False)
    yield lambda: closed_cluster.interrupt_calls(ClusterClosedError, in_every_thread=True)
    closed_cluster.stop_refusing()


def future_of(reference):
    future = Future()
    future.object_ref = reference
    return future


def test_only_the_futures_of_this_driver_fail(close):
    with mock.patch.object(ray.util.client.ray.get_context(), "client_worker", mock.Mock()):
        clients = ClientObjectRef(ray.ObjectRef.from_random().binary()).future()
    drivers, users = future_of(ray.ObjectRef.nil()), future_of("a key of the user's")
    close()
    assert isinstance(drivers.exception(timeout=0), ClusterClosedError)
    assert (clients.done(), users.done()) == (False, False)


def test_a_new_call_is_refused_unless_it_goes_to_a_client_session(close, monkeypatch):
    monkeypatch.setattr(auto_init_hook, "auto_init_ray", lambda: "let through")
    close()
    with ThreadPoolExecutor() as pool:
        assert isinstance(pool.submit(auto_init_hook.auto_init_ray).exception(), ClusterClosedError)
        monkeypatch.setattr(type(ray.util.client.ray), "is_connected", lambda _: True)
        assert pool.submit(auto_init_hook.auto_init_ray).result() == "let through"
