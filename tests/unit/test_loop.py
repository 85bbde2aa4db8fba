"""A pass of the loop in which something raises."""

from operator import attrgetter
from unittest import mock

import pytest

from ray_on_spark.control import actions, policies
from ray_on_spark.control.loop import Loop
from ray_on_spark.control.state import Phase
from ray_on_spark_server.nodes import Cause, State
from tests.support.cluster_states import NOW, state_of, worker

SILENT = worker(State.RUNNING, heard_at=NOW - 999)


def loop_that_sees(cluster):
    observer = mock.Mock(cluster_state=lambda: cluster, memory=cluster.memory)
    return Loop(observer, *(mock.Mock() for _ in range(8)))


@pytest.mark.parametrize(
    ("phase", "listed"), [(Phase.RUNNING, "WHILE_OPEN"), (Phase.CLOSING, "WHILE_CLOSING")]
)
def test_a_policy_that_raises_decides_nothing_and_the_others_still_run(phase, listed, monkeypatch):
    def broken(cluster):
        yield actions.RecordEvent("degraded", "half a decision")
        raise ZeroDivisionError

    def closing(cluster):
        yield actions.CloseCluster("unused", False)

    monkeypatch.setattr(policies, listed, (broken, closing))
    loop = loop_that_sees(state_of(phase=phase))
    with pytest.raises(ZeroDivisionError):
        loop.step()
    loop.close_cluster.assert_called_once_with("unused", False)
    loop.report.assert_called_once()
    loop.record_event.assert_not_called()


@pytest.mark.parametrize("broken", ["publish", "spark.keep_backlog", "ray.send_cordon_changes"])
def test_a_deadline_is_kept_and_the_status_shown_though_a_call_raises(broken):
    loop = loop_that_sees(state_of(SILENT))
    attrgetter(broken)(loop).side_effect = RuntimeError("can't start new thread")
    with pytest.raises(RuntimeError, match="new thread"):
        loop.step()
    node_id, ending = loop.registry.stop.call_args.args
    assert (node_id, ending.cause) == (SILENT.node_id, Cause.CONTACT_LOST)
    loop.report.assert_called_once()
