"""What an owner does with a cluster in the test of its ports, in a driver without pytest."""

import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import ray
import ray.util.state
from ray.job_submission import JobSubmissionClient

from ray_on_spark import map_in_ray, start_cluster, to_ray, to_spark
from ray_on_spark.driver.auth import ray_token
from ray_on_spark.node import tls
from tests.support.clusters import head_folder, workers
from tests.support.in_driver import on
from tests.support.waiting import wait_until

MARKER = "a-row-that-no-one-may-read"
_OTHER_PROCESS = """
import ray, ray_on_spark
cluster = ray_on_spark.attach()
ray.init(cluster.address)
print(len(cluster.status().nodes), ray.get(ray.remote(lambda: 7).remote()))
"""


def start(driver, **settings):
    """A worker on each executor's host, and on each a slot that is left to Spark."""
    small = {"cpus": 1, "object_store_memory": "100m", "max_workers": 2}
    driver.cluster = cluster = start_cluster(dashboard_host="0.0.0.0", **small | settings)
    ray.init()
    assert cluster.client_address and cluster.dashboard_link
    return [it.host for it in workers(cluster)]


def use_everything(driver):
    """It leaves running all that listens on a port."""
    cluster, spark = driver.cluster, driver.spark
    rows = spark.range(0, 2000, 1, 2).selectExpr("id", f"concat('{MARKER}', id) as text")
    there_and_back = to_spark(to_ray(rows).repartition(3).map_batches(lambda it: it))
    assert there_and_back.where("text like 'a-row%'").count() == 2000
    driver.mapped = map_in_ray(rows, lambda it: it, rows.schema, concurrency=1)
    assert driver.mapped.where("text like 'a-row%'").count() == 2000

    address = cluster.client_address

    def ask_ray(_):
        ray.init(address)  # and stays, so that the session's own server keeps listening
        return ray.get(ray.remote(num_cpus=0)(lambda: 42).remote())

    assert spark.sparkContext.parallelize([0], 1).map(ask_ray).collect() == [42]

    assert on_each_worker(cluster, lambda: os.environ["GREETING"]) == ["hi", "hi"]

    jobs = JobSubmissionClient(cluster.dashboard_link)
    job = jobs.submit_job(entrypoint=f"{sys.executable} -c 'import ray; ray.init(); print(6 * 7)'")
    wait_until(lambda: jobs.get_job_status(job).is_terminal(), "the job's end")
    assert "42\n" in jobs.get_job_logs(job), jobs.get_job_logs(job)

    bare = {name: it for name, it in os.environ.items() if name[:8] not in ("RAY_USE_", "RAY_TLS_")}
    bare = {name: it for name, it in bare.items() if name not in ("RAY_ADDRESS", "RAY_AUTH_MODE")}
    done = subprocess.run([sys.executable, "-c", _OTHER_PROCESS], env=bare, capture_output=True)
    assert b"3 7" in done.stdout.splitlines(), done.stderr.decode()


def on_each_worker(cluster, function):
    task = ray.remote(num_cpus=0, runtime_env={"env_vars": {"GREETING": "hi"}})(function)
    return ray.get([task.options(scheduling_strategy=on(it)).remote() for it in workers(cluster)])


def use_the_state_api_across_hosts(driver):
    """That is Ray's plain HTTP: from a task to the dashboard, and from there to each agent."""
    assert on_each_worker(driver.cluster, lambda: len(ray.util.state.list_nodes())) == [3, 3]
    found = ray.util.state.list_runtime_envs()
    assert {"GREETING": "hi"} in [it.runtime_env.get("env_vars") for it in found]


def secrets(driver):
    folder = head_folder(driver.cluster)
    keys = ["PRIVATE KEY"] if Path(folder.tls).exists() else []
    return [ray_token.find_or_make()[0], folder.secret.read_text(), *keys]


def what_another_host_needs(driver):
    """The two addresses, the token, and by variable the text of each TLS file."""
    cluster = driver.cluster
    dashboard = f"http://{cluster.address.split(':')[0]}:{urlsplit(cluster.dashboard_link).port}"
    files = {it: Path(os.environ[it]).read_text() for it in tls.FILES if it in os.environ}
    return dashboard, str(cluster.client_address), ray_token.find_or_make()[0], files


def sparks_own_port(driver):
    """For accumulators. PySpark 4.3 can also use a Unix socket."""
    return driver.spark.sparkContext._accumulatorServer.server_address[1]


def close(driver):
    driver.mapped = None
    driver.cluster.close()
    return [name for name in os.environ if name.startswith(("RAY_TLS", "RAY_USE_TLS", "RAY_AUTH"))]
