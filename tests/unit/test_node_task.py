import socket
import time
from types import SimpleNamespace

import pytest

from ray_on_spark.node import checkin, task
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


def test_between_rare_check_ins_a_node_notices_that_the_head_is_gone(monkeypatch):
    monkeypatch.setattr(task, "_SECONDS_BETWEEN_LOOKS", 0.01)
    quiet_node = SimpleNamespace(ready=True, wait=lambda seconds, _: time.sleep(seconds))
    with socket.create_server(("127.0.0.1", 0)) as head:
        spec = SimpleNamespace(server_host="127.0.0.1", gcs_port=head.getsockname()[1])
        resting = task._Task(spec, wakeup=None)
        resting._rest(quiet_node, {"interval": 0.05}, {})
    with pytest.raises(checkin.OwnerGone):
        resting._rest(quiet_node, {"interval": 0.05}, {})


@pytest.mark.parametrize(
    ("was_woken", "spilled_now", "seconds"), [(True, 0, 20), (True, 1, 5), (False, 0, 5)]
)
def test_a_task_rests_longer_only_without_news_and_if_wakeups_reach_it(
    was_woken, spilled_now, seconds
):
    waits = []
    node = SimpleNamespace(
        ready=None, wait=lambda it, _: waits.append(it), spilled=lambda: {"bytes": spilled_now}
    )
    resting = task._Task(None, wakeup=None)
    resting._was_ever_woken = was_woken
    resting._rest(node, {"interval": 5, "quiet_interval": 20}, {"bytes": 0})
    assert sum(waits) == seconds
