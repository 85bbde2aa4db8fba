import pytest

from ray_on_spark.autoscaler import monitor

IDLE = {"nodes": {"head": {}}, "requests": [], "placement_groups": []}
TASK, GROUP = IDLE | {"requests": [{}]}, IDLE | {"placement_groups": [{}]}
WITH_WORKER = TASK | {"nodes": {"head": {}, "worker": {}}}


@pytest.mark.parametrize(
    ("loads", "waits"),
    [
        ([IDLE, IDLE, TASK], [0.2, 1, 1]),
        ([IDLE, GROUP], [0.1, 1]),
        ([IDLE], [1, 1]),
        ([WITH_WORKER], [1, 1]),
        ([TASK, WITH_WORKER, TASK], [0, 1, 0]),
        ([None], [1]),  # a reading that fails
    ],
)
def test_only_new_work_in_a_cluster_without_workers_shortens_a_wait(monkeypatch, loads, waits):
    slept, loads = [], list(loads)
    monkeypatch.setattr(monitor, "sleep", slept.append)
    monkeypatch.setattr(monitor, "monotonic", lambda: sum(slept))
    demand = monitor.FirstDemand(lambda: loads.pop(0) if loads[1:] else loads[0])
    for expected in waits:
        before = sum(slept)
        demand.wait(1)
        assert sum(slept) - before == pytest.approx(expected)
