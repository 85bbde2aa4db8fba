"""Real Spark sessions for tests."""

import contextlib
import os
import shutil
import sys
import tempfile

import pyspark
from pyspark.sql import SparkSession

from tests.support.daemons import QUICK_SPARK_JVM, WORK_FOLDER
from tests.support.waiting import wait_until

# Dynamic allocation as Dataproc often has it.
SPARING = {
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.dynamicAllocation.executorAllocationRatio": "0.3",
}


@contextlib.contextmanager
def spark_session(master, conf=None, executors=0, python=sys.executable):
    """One session at a time: a process has one Spark context."""
    os.environ["PYSPARK_PYTHON"] = python
    scratch = tempfile.mkdtemp(prefix="spark-")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": scratch,
        "spark.executor.memory": "512m",
        "spark.executor.extraJavaOptions": QUICK_SPARK_JVM,
        **(conf or {}),
    }
    builder = SparkSession.builder.master(master)
    for key, value in settings.items():
        builder = builder.config(key, value)
    spark = builder.getOrCreate()
    application = spark.sparkContext.applicationId
    try:
        spark.sparkContext.setLogLevel("ERROR")
        tracker = spark.sparkContext._jsc.sc().statusTracker()
        wait_until(lambda: len(tracker.getExecutorInfos()) > executors, "Spark's executors")
        yield spark
    finally:
        spark.stop()
        # Settings given to the first session become JVM properties, which later ones inherit.
        for key in settings:
            pyspark.SparkContext._jvm.System.clearProperty(key)
        shutil.rmtree(scratch, ignore_errors=True)
        remove_work_folder(application)


def remove_work_folder(application):
    shutil.rmtree(WORK_FOLDER / application, ignore_errors=True)


def running_tasks(spark, node):
    """The ids of job and task, for each that holds a slot for a worker."""
    store, tracker = spark.sparkContext._jsc.sc().statusStore(), spark.sparkContext.statusTracker()
    jobs = set(tracker.getJobIdsForGroup(node.spark_job_group_id)) & set(tracker.getActiveJobsIds())
    found = []
    for job in jobs:
        listed = store.taskList(store.job(job).stageIds().head(), 0, 100)
        tasks = map(listed.apply, range(listed.size()))
        found += [(job, it.taskId()) for it in tasks if it.status() == "RUNNING"]
    return found


def killed_tasks(spark):
    """Of the user's jobs. A worker's job may be cancelled while it waits for its slots."""
    context = spark.sparkContext._jsc.sc()
    context.listenerBus().waitUntilEmpty()
    listed = context.statusStore().jobsList(None)
    jobs = map(listed.apply, range(listed.size()))
    return sum(it.numKilledTasks() for it in jobs if "ray-on-spark-" not in str(it.jobGroup()))
