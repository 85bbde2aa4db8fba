"""Plans for Spark settings that cannot run here."""

import dataclasses
import re

from ray_on_spark.config.model import ClusterConfig
from ray_on_spark.config.units import GIB
from ray_on_spark.sizing.container import Host
from ray_on_spark.sizing.grant import read_grant
from ray_on_spark.sizing.planner import make_plan
from ray_on_spark_server.spark.jobs import Executor

BIG_HOST = Host("big", cores=64, memory=250 * GIB, shared_memory=125 * GIB)


def plan_for(
    conf=None, hosts="ab", host=None, driver=None, cores=4, growth=None, is_global=False, **settings
):
    """One executor for each letter of `hosts`."""
    conf = {"spark.master": "spark://master:7077", "spark.executor.memory": "4g", **(conf or {})}
    executors = [Executor(name, cores) for name in hosts]
    grant = read_grant(conf, executors, dataclasses.replace(BIG_HOST, **(host or {})), growth)
    driver = dataclasses.replace(BIG_HOST, **(driver or {}))
    return make_plan(ClusterConfig(**settings), grant, driver, is_global)


def pasted(message):
    """The settings in its `--conf` lines."""
    return dict(re.findall(r"^\s*--conf (\S+?)=(\S+)$", message, re.MULTILINE))
