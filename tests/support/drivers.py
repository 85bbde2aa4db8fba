"""A driver in a process of its own, which a test can question, signal and kill."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

_SCRIPT = """
import json, os, signal, sys
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
from pyspark.sql import SparkSession
from ray_on_spark import start_cluster
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()

def start():
    global cluster
    cluster = start_cluster(max_workers=1, object_store_memory="100m", dashboard=False)

def answer():
    import ray
    ray.init(ignore_reinit_error=True)
    return ray.get(ray.remote(lambda: 42).remote())

def nodes():
    return [node.node_id for node in cluster.status().nodes if node.state == "running"]

while True:
    try:
        print(json.dumps(eval(input()), default=repr), file=answers)
    except KeyboardInterrupt:
        print(json.dumps("interrupted"), file=answers)
"""


class Driver:
    def __init__(self, process):
        self.process = process

    def send(self, expression):
        self.process.stdin.write(expression + "\n")
        self.process.stdin.flush()

    def reply(self):
        return json.loads(self.process.stdout.readline())

    def ask(self, expression):
        self.send(expression)
        return self.reply()


@contextlib.contextmanager
def driver(**variables):
    with subprocess.Popen(
        [sys.executable, "-c", _SCRIPT],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYSPARK_PYTHON": sys.executable, **variables},
        start_new_session=True,
    ) as process:
        try:
            yield Driver(process)
        finally:
            process.kill()


_PROLOGUE = """
import os, signal, sys, threading, time
import ray
from pyspark.sql import SparkSession
from ray_on_spark import *
from tests.support.clusters import processes_of
from tests.support.waiting import wait_until
spark = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
"""


@contextlib.contextmanager
def script(text, log, **variables):
    """Runs a user's script that has `spark`, with all that it prints going to `log`."""
    with (
        open(log, "w") as output,
        subprocess.Popen(
            [sys.executable, "-u", "-c", _PROLOGUE + textwrap.dedent(text)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "PYSPARK_PYTHON": sys.executable, **variables},
            cwd=Path(__file__).parents[2],
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
