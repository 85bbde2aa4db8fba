"""Where our jobs cannot be taken off Spark's progress bar, the user is told the setting, once."""

import pytest

from ray_on_spark_server.spark.connect_jobs import ConnectJobs
from ray_on_spark_server.spark.jobs import advise_on_progress_bar

CLIENTS_BAR = "SPARK_CONNECT_PROGRESS_BAR_ENABLED"


@pytest.fixture(autouse=True)
def nothing_said_yet():
    advise_on_progress_bar.cache_clear()


@pytest.mark.parametrize(("value", "told"), [("1", [f"{CLIENTS_BAR}=0"]), ("0", [])])
def test_over_connect_only_the_clients_own_bar_counts(caplog, monkeypatch, value, told):
    monkeypatch.setenv(CLIENTS_BAR, value)
    ConnectJobs(None), ConnectJobs(None)
    assert [it.split()[-1].rstrip(".") for it in caplog.messages] == told
