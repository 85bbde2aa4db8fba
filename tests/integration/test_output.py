"""Every line that a script shows on a terminal, with Spark's own log level and progress bar."""

import re

from tests.support.leaks import nothing_left
from tests.support.terminals import on_terminal

SCRIPT = """
import time
from concurrent.futures import ThreadPoolExecutor
import ray
from pyspark.sql import SparkSession
from ray_on_spark import start_cluster
from tests.support.waiting import wait_until

spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
context = spark.sparkContext
stages = context.statusTracker().getActiveStageIds
root_logger = context._jvm.org.apache.logging.log4j.LogManager.getRootLogger().get()
nap = ray.remote(lambda seconds: time.sleep(seconds))

print("Spark is up")
settings = {"min_workers": 1, "max_workers": 2, "object_store_memory": "100m", "dashboard": False}
with start_cluster(name="mine", **settings) as cluster:
    ray.init()
    ray.get(ray.remote(lambda: print("from a task")).remote())
    input()

    print("Ours:", *stages())
    try:
        ThreadPoolExecutor().submit(context.parallelize([600], 1).map(time.sleep).count).result()
    except KeyboardInterrupt:
        input()
    ray.get(nap.remote(0))

    never = nap.options(num_gpus=1).remote(0)
    input()
    ray.cancel(never)

    cluster.scale(2)
    cluster.wait_for_workers(2)
    busy = [nap.remote(600) for _ in range(2)]
    wait_until(lambda: not ray.available_resources().get("CPU"), "the tasks to run")
    cluster.scale(8)
    wait_until(lambda: len(stages()) == 8, "six jobs to queue")
    cluster.scale(2)
    wait_until(lambda: len(stages()) == 2, "those to be cancelled")
wait_until(lambda: root_logger.getFilter() is None, "Spark's log to be as it was")
print("The end")
"""
RAYS = r"[\d-]+ [\d:,]+\s+INFO worker\.py:\d+ -- "
EXPECTED = [
    r"Ray cluster mine is up with 1 worker after [\d.]+ s\.",
    RAYS + r"Using address \S+ set in the environment variable RAY_ADDRESS",
    RAYS + r"Connecting to existing Ray cluster at address: \S+",
    RAYS + r"Connected to Ray cluster\.",
    r"\(<lambda> pid=\d+\) from a task",
    r"Ours: \d+",
    r"Pending: 1 x task or actor \{CPU: 1, GPU: 1\}\. No worker group fits it\. .*",
    r"Ray cluster mine closed after .* 0 failures\.",
    r"The end",
]
SOMETIMES = "|".join(
    [
        r"^Ray cluster mine has 2 workers\.$",  # unless the autoscaler was quicker
        "Failed to determine local IP",  # Ray's, on a host without a network
        r"^\(raylet\) There are tasks with infeasible resource requests",  # Ray's, beside ours
        r"^\(raylet\) Task <lambda> failed\. There are 3 retries remaining",  # at the close
        r"^[|/\\-] ",  # the progress line, as it was when one of those others came
        "If both fill theirs|/dev/shm",  # ours, on a small host
    ]
)


def test_each_line_is_wanted_and_only_the_users_job_has_a_bar():
    with nothing_left(within=15), on_terminal(SCRIPT, columns=1000) as terminal:
        terminal.wait_for("from a task", timeout=120)
        terminal.type("\n")

        # Spark lists the oldest stages first, so the worker's would be on this row.
        terminal.wait_for(r"^\[Stage \d+:> +\(0 \+ 1\) / 1\]$")
        ours, bar = terminal.screen()[-2:]
        users = re.match(r"\[Stage (\d+)", bar)[1]
        assert users != ours.split()[-1]

        terminal.type("\x03")  # PySpark cancels every job, and the worker gets another
        terminal.wait_for(f"WARN TaskSetManager: Lost task 0.0 in stage {users}.0")
        terminal.type("\n")
        terminal.wait_for("^Pending")
        terminal.type("\n")
        screen = terminal.finish()

    shown = screen[screen.index("Spark is up") + 1 :]
    lines = [it for it in shown if not re.search(rf"{SOMETIMES}|[Ss]tage {users}\b", it)]
    assert len(lines) == len(EXPECTED), "\n".join(lines)
    assert [
        it for it, like in zip(lines, EXPECTED, strict=True) if not re.fullmatch(like, it)
    ] == []
