"""Only the noise of Ray's goes, only for our cluster, and only for a while."""

import logging

import pytest
from ray._private import worker

from ray_on_spark.driver import patches
from ray_on_spark.driver.patches import log_filters

HANG = "Warning: The Ray cluster currently does not have any available CPUs."
INFEASIBLE = "There are tasks with infeasible resource requests that cannot be scheduled."


@pytest.fixture(autouse=True)
def connected_to_ours(monkeypatch):
    monkeypatch.setattr(log_filters, "is_driver_of", lambda address: address == "ours")


@pytest.mark.parametrize(
    ("address", "can_get_cpus", "is_kept"),
    [("ours", True, False), ("ours", False, True), ("another", True, True)],
)
def test_the_warning_of_a_hang_stays_where_it_may_be_true(address, can_get_cpus, is_kept):
    logger = logging.getLogger("ray.data.dataset")

    def passes(message):
        return bool(logger.filter(logging.makeLogRecord({"msg": message})))

    with patches.without_false_hang_warning(address, lambda: can_get_cpus):
        assert (passes(HANG), passes("Another warning")) == (is_kept, True)
    assert passes(HANG)


def test_other_notices_and_what_tasks_print_still_show(monkeypatch):
    shown = []
    monkeypatch.setattr(worker, "print_to_stdstream", lambda data: shown.append(data))
    noise = {"pid": "raylet", "lines": [INFEASIBLE]}
    wanted = [{"pid": "raylet", "lines": ["A worker died."]}, {"pid": 7, "lines": [INFEASIBLE]}]
    with patches.without_infeasible_notice("ours"):
        for data in (noise, *wanted):
            worker.print_to_stdstream(data)
    assert shown == wanted
