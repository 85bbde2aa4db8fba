import os

from hypothesis import settings

from tests.support.daemons import QUICK_JVM, QUICK_SPARK_JVM

# Nothing leaves the machine: Spark and Ray stay on loopback, and Ray reports no usage.
os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["SPARK_LAUNCHER_OPTS"] = QUICK_JVM
os.environ["SPARK_SUBMIT_OPTS"] = QUICK_SPARK_JVM

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

pytest_plugins = ["pytester", "tests.support.parallel"]
