import contextlib
import socket
from types import SimpleNamespace

import pytest

from ray_on_spark.node import agent, checkin
from ray_on_spark.node.slots import SlotTasks, wait_for_release
from ray_on_spark_server.wire import CheckIn
from tests.support.job_server import job_server
from tests.support.waiting import wait_until


def test_a_report_that_cannot_be_posted_comes_with_the_jobs_result(monkeypatch):
    def run(_):
        where = {"node_id": "worker-1", "attempt": "a"}
        registry.check_in(CheckIn(**where, host="h", host_cores=1, wakeup_port=9), "127.0.0.1")
        report = {"cause": "crashed", "detail": "Its raylet died.", "log_tail": "the log"}
        return checkin.report_exit(SimpleNamespace(**where), report)

    monkeypatch.setattr(checkin, "post", lambda *_, **__: None)  # a busy server
    with job_server(spark=SimpleNamespace(run=run)) as server:
        registry = server.registry
        registry.create("worker", 1, "request")
        (node,) = wait_until(registry.history, "the node to end")
    ending = node.ending
    assert (ending.cause, ending.detail, ending.log_tail) == (
        "crashed",
        "Its raylet died.",
        "the log",
    )


class WaitingAgent:
    """A node agent on a fake clock, whose node reports nothing but `spilled`."""

    def __init__(self, monkeypatch, spec, was_woken=False, spilled=0):
        self.now = 0.0
        monkeypatch.setattr(agent, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(agent, "readable", self._sleep)
        self._agent = agent.NodeAgent(spec, SimpleNamespace(was_ever_woken=was_woken))
        self._node = SimpleNamespace(
            ready=hasattr(spec, "gcs_port"), wait=lambda *_: False, spilled=lambda: spilled
        )

    def wait(self, **reply):
        self._agent._wait_for_next_check_in(self._node, reply, {"epoch": 0}, 0)

    def _sleep(self, seconds, *_):
        self.now += seconds


def test_between_rare_check_ins_a_node_notices_that_the_head_is_gone(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as head:
        spec = SimpleNamespace(epoch=0, server_host="127.0.0.1", gcs_port=head.getsockname()[1])
        waiting = WaitingAgent(monkeypatch, spec)
        waiting.wait(interval=30)
    with pytest.raises(checkin.DriverGone):
        waiting.wait(interval=30)
    assert waiting.now == 35


@pytest.mark.parametrize(
    ("was_woken", "spilled_now", "seconds"), [(True, 0, 20), (True, 1, 5), (False, 0, 5)]
)
def test_a_node_agent_waits_longer_only_without_news_and_if_wakeups_reach_it(
    monkeypatch, was_woken, spilled_now, seconds
):
    waiting = WaitingAgent(monkeypatch, SimpleNamespace(epoch=0), was_woken, spilled_now)
    waiting.wait(interval=5, idle_interval=20)
    assert waiting.now == seconds


def test_slot_tasks_count_only_for_their_epoch_and_leave_when_it_is_over(tmp_path):
    def connect(epoch, needed):
        task = stack.enter_context(socket.socket(socket.AF_UNIX))
        task.connect(str(tmp_path / "slots"))
        task.sendall(f"{epoch} {needed}".encode())
        tasks.poll()
        return task

    with contextlib.ExitStack() as stack:
        first, agents_end = map(stack.enter_context, socket.socketpair())
        tasks = SlotTasks(tmp_path / "slots", agents_end, epoch=0)
        stack.callback(lambda: [it.close() for it in tasks.sockets()])
        assert tasks.are_all_here
        connect(2, needed=2)
        assert (wait_for_release(first), tasks.epoch, tasks.are_all_here) == ("", 2, False)
        assert (wait_for_release(connect(1, needed=1)), tasks.are_all_here) == ("", False)
        last = connect(2, needed=2)
        assert (tasks.are_all_here, tasks.has_lost_one) == (True, False)
        last.close()
        tasks.poll()
        assert (tasks.are_all_here, tasks.has_lost_one) == (False, True)
