"""Where our jobs cannot be taken off Spark's progress bar, the user is told the setting, once."""

from types import SimpleNamespace

import pytest

from ray_on_spark_server.spark.connect_jobs import ConnectJobs
from ray_on_spark_server.spark.jobs import advise_on_progress_bar

SETTING = "spark.ui.showConsoleProgress=false"
CLIENTS_BAR = "SPARK_CONNECT_PROGRESS_BAR_ENABLED"


@pytest.fixture(autouse=True)
def nothing_said_yet():
    advise_on_progress_bar.cache_clear()


@pytest.mark.parametrize(
    ("variable", "shows", "told"),
    [
        ("SPARK_LOCAL_REMOTE", "true", [SETTING]),
        ("SPARK_LOCAL_REMOTE", "false", []),
        (CLIENTS_BAR, "true", [f"{CLIENTS_BAR}=0"]),
    ],
)
def test_over_connect_only_a_bar_on_this_terminal_counts(
    caplog, monkeypatch, variable, shows, told
):
    for name in ("SPARK_LOCAL_REMOTE", CLIENTS_BAR):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "1")
    session = SimpleNamespace(is_stopped=False, conf={"spark.ui.showConsoleProgress": shows})
    ConnectJobs(session), ConnectJobs(session)
    assert [it.split()[-1].rstrip(".") for it in caplog.messages] == told
