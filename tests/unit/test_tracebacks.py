import traceback

import pytest

from ray_on_spark import ConfigError, StartupError, start_cluster
from ray_on_spark.errors import with_short_tracebacks


def functions_in(error):
    return [it.name for it in traceback.extract_tb(error.__traceback__)]


def test_a_slip_does_not_show_the_depths_that_noticed_it():
    with pytest.raises(ConfigError, match="takes a SparkSession, not 2") as caught:
        start_cluster(2)
    assert not {"start", "make_cluster_spec", "session_or_active"} & set(functions_in(caught.value))


def test_a_bug_and_a_cause_keep_their_frames():
    def divide():
        return 1 / 0

    def explain():
        try:
            divide()
        except ZeroDivisionError as error:
            raise StartupError("It did not start.") from error

    with pytest.raises(ZeroDivisionError) as bug:
        with_short_tracebacks(divide)()
    with pytest.raises(StartupError) as ours:
        with_short_tracebacks(explain)()
    assert functions_in(bug.value)[-1] == functions_in(ours.value.__cause__)[-1] == "divide"
    assert "explain" not in functions_in(ours.value)
