"""Makes a Spark session for the command line and the pytest plugin, which are not given one."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from typing import Any

from ..errors import StartupError
from .auth.variables import environment

NO_USAGE_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}


@contextlib.contextmanager
def embedded_spark(master: str | None = None) -> Iterator[Any]:
    """The application that spark-submit made, or else a new one, by default on this machine."""
    from pyspark.sql import SparkSession

    if existing := SparkSession.getActiveSession():
        yield existing
        return
    builder, variables = SparkSession.builder, {}
    submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if not submitted:
        require_java()
        master = master or "local[*]"
        builder = builder.appName("ray-on-spark").config("spark.ui.showConsoleProgress", "false")
        builder = builder.config("spark.log.level", "ERROR")
        variables = {"PYSPARK_PYTHON": sys.executable}
        if master.startswith("local"):
            variables["SPARK_LOCAL_IP"] = "127.0.0.1"
            builder = builder.config("spark.ui.enabled", "false")
    with environment({name: os.environ.get(name, it) for name, it in variables.items()}):
        try:
            spark = (builder.master(master) if master else builder).getOrCreate()
        except Exception as error:
            lines = [line for line in str(error).splitlines() if not line.startswith("\t")]
            raise StartupError(f"Spark did not start: {' '.join(lines)}") from None
        try:
            yield spark
        finally:
            spark.stop()


def require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if shutil.which("java", path=os.path.join(home, "bin") if home else None):
        return
    install = (
        "brew install --cask temurin@17"
        if sys.platform == "darwin"
        else "sudo apt-get install openjdk-17-jre-headless"
    )
    problem = f"JAVA_HOME={home} has no bin/java: correct it" if home else "none is on PATH"
    raise StartupError(f"Spark needs Java 17, and {problem}. To install it, run: {install}")
