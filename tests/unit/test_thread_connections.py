"""Who gets which of Py4J's connections, where it pins no thread."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from ray_on_spark_server.spark.jvm.thread_connections import ThreadConnections


@pytest.fixture
def pool():
    return ["the user's"]


@pytest.fixture
def call(pool):
    """Returns the connection that it used."""

    def call():
        call.connections.give_back(used := call.connections.take())
        return used

    call.connections = ThreadConnections(mock.Mock, pool.pop, pool.append)
    return call


def test_a_thread_of_ours_keeps_one_connection_which_closes_with_it(call):
    with ThreadPoolExecutor(1, thread_name_prefix="ray-on-spark") as thread:
        first, second = (thread.submit(call).result() for _ in range(2))
        assert first is second and call() == "the user's" != first
        first.close.assert_not_called()
    first.close.assert_called_once()


def test_a_finalizer_leaves_the_pool_alone_in_any_thread(call, pool):
    used = []
    call.connections.finalize(lambda: used.append(call()))
    assert used != pool == [call()]
