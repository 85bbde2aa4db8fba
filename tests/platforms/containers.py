"""What the tests on YARN and on Kubernetes share."""

from ray_on_spark import doctor
from tests.support import in_driver
from tests.support.applications import RECIPES_ANSWER
from tests.support.waiting import wait_until


def overheads(size):
    return {f"spark.{role}.memoryOverhead": size for role in ("driver", "executor")}


ROOMY = overheads("3g")
DEFAULT_HEAPS_FULL = in_driver.full_heap("driver", "1g") | in_driver.full_heap("executor", "1g")


def assert_answered_without_advice(output):
    assert RECIPES_ANSWER in output, output[-6000:]
    assert "--conf" not in output, f"the recipe needs no more settings:\n{output[-6000:]}"


def run_the_doctor(driver):
    """For `Application.run`, after whatever cluster the test has used."""
    if cluster := getattr(driver, "cluster", None):
        cluster.close()
    return doctor()


def wait_until_nothing_is_left(site):
    wait_until(lambda: not site.leftovers(), lambda: f"these to go: {site.leftovers()}")
