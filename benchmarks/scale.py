"""What a thousand nodes cost the driver.

python -m benchmarks.scale [queued] [check-ins] [churn]
"""

import gc
import heapq
import logging
import multiprocessing
import statistics
import sys
import time
from logging.handlers import BufferingHandler
from typing import Any

import psutil
import requests

from ray_on_spark import start_cluster
from ray_on_spark_server.http.client import JobServerClient
from ray_on_spark_server.nodes import Cause, State
from ray_on_spark_server.wire import ReportExit
from tests.support.job_server import SECRET, job_server
from tests.support.leaks import active_job_groups
from tests.support.sparks import spark_session
from tests.support.waiting import wait_until

NODES = 1000
SECONDS_OF_CHECK_INS = 100


def megabytes(process: psutil.Process) -> float:
    gc.collect()
    return process.memory_info().rss / 1e6


def queued() -> None:
    """Real job groups, asked for by Ray's own autoscaler, on a Spark whose one slot is taken."""
    # It imports Ray, which would count in the memory that `churn` measures.
    from tests.support.clusters import job_server_client

    this = psutil.Process()
    with (
        spark_session("local[1]") as spark,
        start_cluster(spark, max_workers=1, dashboard=False, progress=False) as cluster,
    ):
        context, jvm = spark.sparkContext, spark.sparkContext._jvm
        client = job_server_client(cluster)

        def jobs() -> int:
            return len(context._jsc.sc().statusTracker().getActiveJobIds())

        def heap() -> float:
            jvm.System.gc()
            runtime = jvm.java.lang.Runtime.getRuntime()
            return (runtime.totalMemory() - runtime.freeMemory()) / 1e6

        print("| Queued | Queue (s) | List (ms) | Cancel (s) | Python (+MB) | Heap (+MB) ", end="")
        print("| Python at rest (% of a core) | Leaked |")
        python_before, heap_before = megabytes(this), heap()
        for count in (100, 300, NODES):
            began = time.monotonic()
            cluster.scale(1 + count)
            wait_until(lambda count=count: jobs() == 1 + count, "Spark to have every job", 600)
            has_all = time.monotonic()
            assert len(client.query_nodes()) == 1 + count
            listed = time.monotonic()
            growth = f"{megabytes(this) - python_before:.0f} | {heap() - heap_before:.0f}"
            this.cpu_percent()
            time.sleep(10)
            growth += f" | {this.cpu_percent():.1f}"
            cancelling = time.monotonic()
            cluster.scale(1)
            wait_until(lambda: len(client.query_nodes()) == 1, "every node to end", 600)
            print(
                f"| {count} | {has_all - began:.1f} | {1000 * (listed - has_all):.0f} "
                f"| {time.monotonic() - cancelling:.1f} | {growth} "
                f"| {len(active_job_groups(spark)) - 1} |",
                flush=True,
            )
        print(f"Autoscaler requests in 20 ticks of a second: {autoscaler_requests(20)}")


def autoscaler_requests(seconds: float) -> int:
    log, seen = logging.getLogger("ray_on_spark.server"), BufferingHandler(10**6)
    log.setLevel(logging.DEBUG)
    log.addHandler(seen)
    time.sleep(seconds)
    log.removeHandler(seen)
    log.setLevel(logging.NOTSET)
    return sum("/check_in" not in record.getMessage() for record in seen.buffer)


def post(url: str, body: dict[str, Any]) -> requests.Response:
    reply = requests.post(url, json=body, headers={"Authorization": f"Bearer {SECRET}"})
    reply.raise_for_status()
    return reply


def check_in(url: str, node_id: str) -> float:
    body = {"node_id": node_id, "attempt": "a", "host": node_id, "host_cores": 1}
    body |= {"wakeup_port": 9, "ray_node_id": node_id.ljust(56, "0")}
    return post(f"{url}/check_in", body).json()["interval"]


def simulate_nodes(url: str, results: Any) -> None:
    """Each node checks in when it is told to, and an autoscaler lists them once a second."""
    client, latencies = JobServerClient(url, SECRET), []
    node_ids = [node.node_id for node in client.query_nodes()]
    # A node's first check-in makes it starting, and its second running.
    interval = [check_in(url, node_id) for node_id in 2 * node_ids][-1]
    assert all(node.state == "running" for node in client.query_nodes())
    now = time.monotonic()
    due = [(now, ""), *((now + interval * n / NODES, it) for n, it in enumerate(node_ids))]
    results.put("steady")
    while due[0][0] < now + SECONDS_OF_CHECK_INS:
        at, node_id = heapq.heappop(due)
        time.sleep(max(0, at - time.monotonic()))
        began = time.monotonic()
        if node_id:
            heapq.heappush(due, (at + check_in(url, node_id), node_id))
        else:
            reply = post(f"{url}/query_nodes", {})
            latencies.append(1000 * (time.monotonic() - began))
            assert len(reply.json()["nodes"]) == NODES
            heapq.heappush(due, (at + 1, ""))
    results.put(latencies)


def check_ins() -> None:
    """Simulated nodes, over real HTTP from another process."""
    spawn, this = multiprocessing.get_context("spawn"), psutil.Process()
    with job_server(NODES) as server:
        server.registry.create("worker", NODES, "all")
        wait_until(lambda: not server.registry.nodes(State.HELD), "their jobs")
        results = spawn.Queue()
        spawn.Process(target=simulate_nodes, args=(server.url, results)).start()
        results.get()
        this.cpu_percent()
        latencies = results.get()
        print(
            f"{NODES} nodes checking in: the server takes {this.cpu_percent():.1f}% of a core; "
            f"/query_nodes median {statistics.median(latencies):.0f} ms, "
            f"p99 {statistics.quantiles(latencies, n=100, method='inclusive')[-1]:.0f} ms"
        )
        for node in server.registry.nodes():
            server.registry.report_exit(
                ReportExit(node_id=node.node_id, attempt="a", cause=Cause.CLOSED)
            )
            server.spark.cancel(node.spark_job_group_id)


def churn() -> None:
    """Simulated nodes that come and go a hundred at a time."""
    sizes = []
    with job_server(100) as server:
        client = JobServerClient(server.url, SECRET)
        for batch in range(1, 101):
            created = client.create_node("worker", 100, f"batch {batch}")
            for node in created:
                client.terminate_node(node.node_id)
            wait_until(lambda: not server.registry.nodes(), "their jobs to end")
            if batch % 20 == 0:
                sizes.append(f"{100 * batch}: {megabytes(psutil.Process()):.1f}")
    print(f"MB resident after so many nodes have come and gone: {', '.join(sizes)}")


if __name__ == "__main__":
    parts = {"churn": churn, "queued": queued, "check-ins": check_ins}
    for part in sys.argv[1:] or parts:
        parts[part]()
