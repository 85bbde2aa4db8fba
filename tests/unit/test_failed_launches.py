"""When workers that fail to launch end the cluster, and when they must not."""

from ray_on_spark.control.policies.closing import close_if_it_cannot_go_on
from ray_on_spark.sizing.plan import first_bounds
from ray_on_spark_server.nodes import Cause, Ending
from ray_on_spark_server.registry.registry import Registry
from ray_on_spark_server.wire import CheckIn
from tests.support.cluster_states import state_of
from tests.support.plans import plan_for


class Cluster:
    def __init__(self, *groups):
        self.now = 0.0
        group = {"cpus": 1, "min_workers": 0, "max_workers": 9}
        self.plan = plan_for(groups=dict.fromkeys(groups, group))
        self.registry = Registry("id", first_bounds(self.plan), clock=lambda: self.now)

    def start(self, group, ray_node_id=None):
        ((node_id, _),) = self.registry.create(group, 1, str(self.now))
        self.now += 60
        self.registry.queue(node_id)
        place = {"attempt": "a", "host": "h", "host_cores": 2, "wakeup_port": 1}
        for known in (None, ray_node_id):
            self.registry.check_in(CheckIn(node_id=node_id, ray_node_id=known, **place), "")
        return node_id

    def fail_to_launch(self, group, times):
        for _ in range(times):
            node_id, ending = self.start(group), Ending(Cause.LAUNCH_FAILED, "No Ray.")
            self.registry.stop(node_id, ending)
            self.registry.job_ended(node_id, ending)

    def why_closed(self):
        cluster = state_of(registry=self.registry.snapshot(), plan=self.plan)
        return next((it.why for it in close_if_it_cannot_go_on(cluster)), None)


def test_three_failures_end_a_cluster_that_never_worked():
    cluster = Cluster("cpu")
    cluster.fail_to_launch("cpu", 2)
    assert cluster.why_closed() is None
    cluster.fail_to_launch("cpu", 1)
    assert "No Ray." in cluster.why_closed()


def test_a_good_worker_that_is_leaving_still_counts():
    cluster = Cluster("cpu")
    good = cluster.start("cpu", "ray-id")
    cluster.fail_to_launch("cpu", 3)
    cluster.registry.stop(good, Ending(Cause.IDLE))
    assert cluster.why_closed() is None
    cluster.registry.job_ended(good, Ending(Cause.IDLE))
    assert cluster.why_closed() is None


def test_one_broken_group_has_longer_and_ends_no_cluster_whose_other_group_is_starting():
    cluster = Cluster("cpu", "gpu")
    cluster.fail_to_launch("gpu", 3)
    assert cluster.why_closed() is None
    cluster.fail_to_launch("gpu", 3)
    assert "No Ray." in cluster.why_closed()
    cluster.start("cpu")
    assert cluster.why_closed() is None
