"""YARN's own resource manager and two node managers, each on a host of its own."""

import contextlib
import dataclasses
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.applications import PROJECT, TOOLS, Submission
from tests.support.daemons import QUICK_JVM, SPARK_HOME, wait_for_log
from tests.support.namespaces import Host, bridged_hosts

JARS = TOOLS / "yarn"
_SERVER = "org.apache.hadoop.yarn.server"
_SITE = {
    "yarn.resourcemanager.hostname": "master",
    "yarn.nodemanager.resource.memory-mb": 10240,
    "yarn.nodemanager.resource.cpu-vcores": 8,
    "yarn.scheduler.maximum-allocation-mb": 10240,
    # Containers are then no larger than Spark asked for, and a plan has no slack to hide in.
    "yarn.scheduler.minimum-allocation-mb": 1,
    "yarn.nodemanager.pmem-check-enabled": "true",
    "yarn.nodemanager.vmem-check-enabled": "true",
    # Left on, this makes the node manager skip both checks, in the belief that cgroups do them.
    "yarn.nodemanager.resource.memory.enforced": "false",
    "yarn.nodemanager.container-monitor.interval-ms": 1000,
    "yarn.nodemanager.admin-env": "MALLOC_ARENA_MAX=4",  # as Hadoop's own scripts have it
    "yarn.nodemanager.disk-health-checker.enable": "false",
    # Checked at the start all the same, and a tenth of a large disk is more than the tests need.
    "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
    "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 200,
    "yarn.resourcemanager.am.max-attempts": 1,
    "yarn.nodemanager.env-whitelist": "PATH,LANG,JAVA_HOME,RAY_USAGE_STATS_ENABLED,"
    "RAY_USAGE_STATS_REPORT_URL",
}
_QUEUES = {
    "yarn.scheduler.capacity.root.queues": "default",
    "yarn.scheduler.capacity.root.default.capacity": 100,
    "yarn.scheduler.capacity.maximum-am-resource-percent": 1,
    "yarn.scheduler.capacity.node-locality-delay": -1,
}


@dataclasses.dataclass(frozen=True)
class YarnCluster:
    gateway: Host  # where spark-submit runs
    hosts: list[Host]
    shared: Path  # the same on every host, as HDFS would be

    def submit(self, *arguments):
        log = self.shared / f"submit-{secrets.token_hex(4)}.log"
        conf = str(self.shared / "conf")
        variables = {"HADOOP_CONF_DIR": conf, "SPARK_CONF_DIR": conf, "SPARK_HOME": str(SPARK_HOME)}
        variables |= {"SPARK_LAUNCHER_OPTS": QUICK_JVM, "SPARK_SUBMIT_OPTS": QUICK_JVM}
        command = ["env", "-C", self.shared, SPARK_HOME / "bin/spark-submit", *arguments]
        return Submission(self.gateway.start(*command, log=log, env=variables), log)

    def container_output(self):
        files = (it for host in self.hosts for it in host.folder.glob("logs/userlogs/*/*/std*"))
        return "\n".join(it.read_text(errors="replace") for it in sorted(files))

    def leftovers(self):
        """Of Ray, and of any container."""
        found = []
        for host in (self.gateway, *self.hosts):
            found += (path for path in host.temp_files() if "ros-" in path)
            for name in ("/ros-", "ray::", "/ray/", "pyspark.daemon"):
                found += host.processes(name)
        return found


@contextlib.contextmanager
def yarn_cluster(site=None):
    """`site` adds to yarn-site.xml."""
    if not any(JARS.glob("hadoop-client-minicluster-*.jar")):
        reason = "YARN's jars are missing. `make test-platforms` fetches them"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with contextlib.ExitStack() as stack:
        shared = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="yarn-")))
        names = ["master", "host-one", "host-two"]
        hosts = stack.enter_context(bridged_hosts(names, [SPARK_HOME, PROJECT, shared]))
        for host in hosts:
            known = "".join(f"{it.address} {it.name}\n" for it in hosts)
            (host.folder / "hosts").write_text(f"127.0.0.1 localhost\n{known}")
        conf = shared / "conf"
        conf.mkdir()
        _write_xml(conf / "yarn-site.xml", _SITE | (site or {}))
        _write_xml(conf / "capacity-scheduler.xml", _QUEUES)
        _write_spark_defaults(conf / "spark-defaults.conf", shared)
        master, *workers = hosts
        manager = _start_daemon(master, conf, "resourcemanager.ResourceManager")
        nodes = [_start_daemon(it, conf, "nodemanager.NodeManager") for it in workers]
        wait_for_log(*manager, "Transitioned to active state")
        for node in nodes:
            wait_for_log(*node, "Registered with ResourceManager")
        yield YarnCluster(master, workers, shared)


def _start_daemon(host, conf, class_name):
    log, logging = host.folder / "yarn.log", host.folder / "log4j2.properties"
    logging.write_text(
        "logger.use.name=org.apache.hadoop.yarn.server.nodemanager.containermanager.monitor.ContainersMonitorImpl.audit\nlogger.use.level=debug\n"
        "rootLogger.level=info\nrootLogger.appenderRef.out.ref=out\n"
        "appender.out.type=Console\nappender.out.name=out\n"
        "appender.out.layout.type=PatternLayout\nappender.out.layout.pattern=%d %p %c{1}: %m%n\n"
    )
    process = host.start(
        *("java", "-Xmx512m", *QUICK_JVM.split(), "--add-opens=java.base/java.lang=ALL-UNNAMED"),
        *("-cp", f"{conf}:{JARS}/*:{SPARK_HOME}/jars/*"),
        "-Djdk.lang.Process.launchMechanism=VFORK",  # it starts chmod for each file of an archive
        f"-Dlog4j.configurationFile={logging}",
        f"-Dyarn.log.dir={host.folder}/logs",
        f"{_SERVER}.{class_name}",
        log=log,
        env={"JAVA_HOME": str(Path(shutil.which("java")).resolve().parents[1])},
    )
    return process, log


def _write_spark_defaults(path, shared):
    settings = {
        "spark.yarn.jars": f"local:{SPARK_HOME}/jars/*",
        "spark.yarn.stagingDir": shared,
        "spark.yarn.am.memoryOverhead": "1g",  # the virtual check kills Spark's default
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": 2,
        "spark.yarn.am.defaultJavaOptions": QUICK_JVM,
        "spark.driver.defaultJavaOptions": QUICK_JVM,
        "spark.executor.defaultJavaOptions": QUICK_JVM,
    }
    path.write_text("".join(f"{key} {value}\n" for key, value in settings.items()))


def _write_xml(path, settings):
    root = ElementTree.Element("configuration")
    for name, value in settings.items():
        setting = ElementTree.SubElement(root, "property")
        ElementTree.SubElement(setting, "name").text = name
        ElementTree.SubElement(setting, "value").text = str(value)
    ElementTree.ElementTree(root).write(path)
