"""The check of a run's folder, with a stand-in for Spark that runs its task in this process."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

from ray_on_spark.driver.shared_storage import StorageCheck
from ray_on_spark.platforms.base import Platform
from ray_on_spark.platforms.databricks import Databricks
from ray_on_spark.reporting.events import EventLog


def from_another_host(job):
    with mock.patch.object(os.path, "exists", return_value=False):
        return job.task({})


def warnings(folder, run, master="spark://master:7077", platform=Platform):
    jobs = mock.Mock(run=run, executors=lambda: None)
    application = SimpleNamespace(conf={"spark.master": master}, jobs=jobs)
    events = EventLog("name", [])
    spec = SimpleNamespace(application=application, platform=platform(None, False))
    StorageCheck(spec, events)(str(folder))
    assert list(folder.iterdir()) == []
    return [it.message for it in events.all()]


@pytest.mark.parametrize(
    ("master", "platform", "place"),
    [
        ("yarn", Platform, "hdfs://"),
        ("k8s://https://api", Platform, "ReadWriteMany"),
        ("spark://master:7077", Platform, "NFS"),
        ("spark://master:7077", Databricks, "/Volumes/"),
    ],
)
def test_the_warning_names_the_platforms_place(master, platform, place, tmp_path):
    (warning,) = warnings(tmp_path, from_another_host, master, platform)
    assert f"do not see this host's {tmp_path}" in warning and place in warning


def test_a_shared_folder_and_local_spark_get_no_warning(tmp_path):
    assert warnings(tmp_path, lambda job: job.task({})) == []
    assert warnings(tmp_path, from_another_host, "local[2]") == []


def test_a_check_that_fails_says_so_and_stops_no_run(tmp_path):
    (warning,) = warnings(tmp_path, mock.Mock(side_effect=RuntimeError("executor lost")))
    assert "could not check" in warning and "storage_path" in warning
