"""A real Spark Connect server in its own process, and a session connected to it."""

import contextlib
import os
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import psutil
import pytest
from pyspark.sql import SparkSession

from tests.support.daemons import QUICK_JVM, QUICK_SPARK_JVM, SPARK_HOME, start_logged, wait_for_log
from tests.support.sparks import remove_work_folder


@contextlib.contextmanager
def connect_session(host=None, master="local[2]", conf=None):
    """Yield a remote session on a server of its own, here or on a separate host."""
    # PySpark sets SPARK_CONNECT_MODE_ENABLED for good, which forbids any later classic session.
    with connect_server(host, master, conf or {}) as url, mock.patch.dict(os.environ):
        spark = SparkSession.builder.remote(url).create()
        application = spark.conf.get("spark.app.id")
        try:
            yield spark
        finally:
            spark.stop()
    remove_work_folder(application)


@contextlib.contextmanager
def connect_server(host, master, conf):
    if not any((SPARK_HOME / "jars").glob("spark-connect_*.jar")):
        pytest.skip("PySpark includes the Connect server only from 4.0")
    address, port = host.address if host else "127.0.0.1", _free_port()
    with tempfile.TemporaryDirectory(prefix="connect-", dir=host and host.folder) as scratch:
        settings = {
            "spark.connect.grpc.binding.address": address,
            "spark.connect.grpc.binding.port": port,
            "spark.ui.enabled": "false",
            "spark.sql.shuffle.partitions": "2",
            "spark.driver.extraJavaOptions": f"{QUICK_SPARK_JVM} -Djava.io.tmpdir={scratch}",
            "spark.executor.memory": "512m",
            "spark.executor.extraJavaOptions": QUICK_SPARK_JVM,
            **conf,
        }
        command = ["env", "-C", scratch, SPARK_HOME / "bin/spark-submit", "--master", master]
        command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
        for key, value in settings.items():
            command += ["--conf", f"{key}={value}"]
        variables = {
            "SPARK_HOME": str(SPARK_HOME),
            "SPARK_LOCAL_IP": address,
            "SPARK_LAUNCHER_OPTS": QUICK_JVM,
            "PYSPARK_PYTHON": sys.executable,
        }
        log = Path(scratch, "server.log")
        if host:
            process = host.start(*command, log=log, env=variables)
        else:
            process = start_logged(command, log, os.environ | variables)
        try:
            wait_for_log(process, log, "Spark Connect server started")
            yield f"sc://{address}:{port}"
        finally:
            _kill_with_descendants(process)


def _kill_with_descendants(process):
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
