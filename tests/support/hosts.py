"""A real standalone Spark cluster whose master and two workers are on separate hosts."""

import contextlib
import dataclasses
import json
import shlex

from tests.support.daemons import QUICK_JVM, QUICK_SPARK_JVM, SPARK_HOME, wait_for_log
from tests.support.namespaces import BRIDGE_ADDRESS, Host, bridged_hosts

WORKER_CORES = 2
# Discovery scripts report indices on some clusters and UUIDs on others.
GPU_ADDRESSES = {
    "host-one": ["0", "1"],
    "host-two": [
        "GPU-5f0c1a52-7d3e-4b19-9a60-000000000000",
        "GPU-5f0c1a52-7d3e-4b19-9a60-000000000001",
    ],
}
_MASTER_PORT = 7077


@dataclasses.dataclass(frozen=True)
class StandaloneCluster:
    master_url: str
    driver_address: str
    hosts: list[Host]
    master: Host

    def conf(self, extra=None):
        """Settings for `spark_session(cluster.master_url, ...)`: one executor per host."""
        return {
            "spark.driver.host": self.driver_address,
            "spark.driver.bindAddress": self.driver_address,
            "spark.executor.cores": str(WORKER_CORES),
            **(extra or {}),
        }


@contextlib.contextmanager
def standalone_cluster(gpus=False, shared_paths=(), conf=None):
    """Yields once both workers have registered. With `gpus`, each discovers its GPU_ADDRESSES."""
    names = ["master", *GPU_ADDRESSES]
    with bridged_hosts(names, [SPARK_HOME, *shared_paths]) as (master, *hosts):
        url = f"spark://{master.address}:{_MASTER_PORT}"
        conf = {"spark.master.rest.enabled": "false", **(conf or {})}
        daemon = _start_daemon(master, "master.Master", conf, "--port", _MASTER_PORT)
        # A worker that finds no master waits 5 to 15 s before it tries again.
        wait_for_log(*daemon, "Successfully started service 'sparkMaster'")
        workers = [
            _start_worker(host, url, conf | (_gpu_conf(host) if gpus else {})) for host in hosts
        ]
        for worker in workers:
            wait_for_log(*worker, "Successfully registered with master")
        yield StandaloneCluster(url, BRIDGE_ADDRESS, hosts, master)


def _start_worker(host, master_url, conf):
    size = ["--cores", WORKER_CORES, "--memory", "4g"]
    work = ["--work-dir", host.folder / "work"]
    return _start_daemon(host, "worker.Worker", conf, *size, *work, master_url)


def _start_daemon(host, class_name, conf, *arguments):
    settings = host.folder / "spark.conf"
    settings.write_text("".join(f"{key} {value}\n" for key, value in conf.items()))
    # Spark's own scratch files stay out of /tmp, so that what is left there is Ray's.
    scratch = host.folder / "scratch"
    scratch.mkdir()
    log = host.folder / "spark.log"
    process = host.start(
        SPARK_HOME / "bin" / "spark-class",
        f"org.apache.spark.deploy.{class_name}",
        *("--host", host.address, "--properties-file", settings),
        *arguments,
        log=log,
        env={
            "SPARK_HOME": str(SPARK_HOME),
            "SPARK_LOCAL_IP": host.address,
            "SPARK_LOCAL_DIRS": str(scratch),
            "SPARK_LAUNCHER_OPTS": QUICK_JVM,
            "SPARK_DAEMON_JAVA_OPTS": QUICK_SPARK_JVM,
            "SPARK_DAEMON_MEMORY": "256m",
        },
    )
    return process, log


def _gpu_conf(host):
    addresses = GPU_ADDRESSES[host.name]
    report = json.dumps({"name": "gpu", "addresses": addresses})
    script = host.folder / "discover-gpus.sh"
    script.write_text(f"#!/bin/sh\necho {shlex.quote(report)}\n")
    script.chmod(0o755)
    return {
        "spark.worker.resource.gpu.amount": len(addresses),
        "spark.worker.resource.gpu.discoveryScript": script,
    }
