"""Every port of a whole cluster is closed to other users. `make test-ray` runs this on any Ray.

The driver and two executors each have a host of their own, made of namespaces. The calls
come from another user, on the port's own host and on another.
"""

import contextlib
import functools
import json
import re
import socket
import sys
import threading
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import pytest

from ray_on_spark.node.ray_compat.installation import release
from tests.support import closed_clusters
from tests.support.applications import PROJECT, Submission, as_options, puppet
from tests.support.daemons import QUICK_SPARK_JVM, SPARK_HOME
from tests.support.hosts import standalone_cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ANOTHER_USER = PROJECT / "tests/support/another_user.py"
SPARK_ENCRYPTS = {
    "spark.authenticate": "true",
    "spark.authenticate.secret": "sparks-own",
    "spark.network.crypto.enabled": "true",
}
PORT_RANGE = range(20000, 20400)
# By a pattern of its command line, the most ports that a process has of each kind. "Ray" is gRPC,
# with the token or with mutual TLS.
KNOWN = {
    "puppet.py": {"job server": 1, "status page": 1, "transfer": 1, "Ray": 1},
    "/gcs_server ": {"Ray": 1},
    "/raylet/raylet ": {"Ray": 2},
    "/dashboard/dashboard.py": {"HTTP": 2, "Ray": 1},
    "/dashboard/agent.py|^ray::DashboardAgent": {"HTTP": 2, "Ray": 2},  # a job makes it a driver
    "/runtime_env/agent/main.py|^ray::RuntimeEnvAgent": {"HTTP": 1},
    "ray_on_spark.autoscaler.monitor": {"HTTP": 1},
    "ray.util.client.server .*--mode=proxy": {"Ray": 1},
    "ray.util.client.server .*--mode=specific-server": {"Ray": 2},
    "^ray::|/default_worker.py": {"Ray": 1, "transfer": 1},
    "/code agent": {"udp": 1},
    "-m pyspark.daemon": {"udp": 1},  # a worker's first task shares its node agent's
}


class Port(NamedTuple):
    host: object
    pid: int
    command: str
    transport: str
    address: str
    number: int


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    with standalone_cluster(shared_paths=[folder, PROJECT], conf=SPARK_ENCRYPTS) as started:
        yield started, folder


@pytest.fixture(scope="module")
def hosts(site):
    return [site[0].master, *site[0].hosts]


@pytest.fixture(scope="module")
def application(site):
    cluster, folder = site
    own = dict.fromkeys(["spark.driver.host", "spark.driver.bindAddress"], cluster.master.address)
    quick = {f"spark.{it}.extraJavaOptions": QUICK_SPARK_JVM for it in ("driver", "executor")}
    conf = cluster.conf(own | quick | SPARK_ENCRYPTS | {"spark.ui.enabled": "false"})

    def submit(*script):
        command = [SPARK_HOME / "bin/spark-submit", "--master", cluster.master_url]
        env = {"SPARK_HOME": str(SPARK_HOME), "PYSPARK_PYTHON": sys.executable}
        log = folder / "driver.log"
        process = cluster.master.start(*command, *as_options(conf), *script, log=log, env=env)
        return Submission(process, log)

    with puppet(folder, submit) as started:
        yield started


@contextlib.contextmanager
def ray_cluster(application, **settings):
    try:
        application.run(functools.partial(closed_clusters.start, **settings))
        yield
    finally:
        variables_left = application.run(closed_clusters.close)
    assert variables_left == []


@contextlib.contextmanager
def capture(hosts):
    """Of all that leaves or reaches those hosts."""
    packets, done = [], threading.Event()
    links = {f"to-{it.name}" for it in hosts}
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE, so that none is dropped
        tap.settimeout(0.2)

        def read():
            while not done.is_set():
                with contextlib.suppress(TimeoutError):
                    packet, (link, *_) = tap.recvfrom(1 << 17)
                    packets.extend([packet] * (link in links))

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            yield packets
        finally:
            done.set()
            reader.join()


def seen_in(packets, texts):
    return [text for text in texts if any(text.encode() in it for it in packets)]


def ports_of(application, hosts):
    found = [
        Port(host, *it)
        for host in hosts
        for it in json.loads(host.run(sys.executable, ANOTHER_USER, "list"))
    ]
    sparks = application.run(closed_clusters.sparks_own_port)
    return [
        it
        for it in found
        if it.transport == "udp" or not (it.number == sparks or "pyspark.daemon" in it.command)
    ]


def call(from_host, targets):
    text = from_host.run(sys.executable, ANOTHER_USER, "call", json.dumps(targets), timeout=300)
    return json.loads(text.splitlines()[-1])


def what_another_user_finds(hosts, ports):
    """For each port its protocol, and all that another user could do there."""
    found = {it: ["udp", []] for it in ports if it.transport == "udp"}
    for place, host in enumerate(hosts):
        own = [it for it in ports if it.host is host and it.transport == "tcp"]
        targets = [
            [host.address if it.address == host.address else "127.0.0.1", it.number] for it in own
        ]
        found |= dict(zip(own, call(host, targets), strict=True))
        from_afar = call(hosts[place - 1], [[host.address, it.number] for it in own])
        for port, (_, allowed) in zip(own, from_afar, strict=True):
            found[port][1] += allowed
    return {port: it for port, it in found.items() if it[0] != "refused"}  # it has just ended


def assert_all_are_known_and_closed(findings, encrypted):
    has_tls = encrypted or release() < (2, 52)
    kinds = {"mutual TLS" if has_tls else "gRPC": "Ray", "HTTPS": "job server"}
    numbers = defaultdict(set)  # one port may be bound at two addresses
    for port, (protocol, _) in findings.items():
        kind = kinds.get(protocol, protocol)
        if "puppet.py" in port.command and protocol == "HTTP":
            kind = "status page" if encrypted else "job server"
        numbers[port.host.name, port.pid, port.command, kind].add(port.number)

    def most(command, kind):
        return next((it for name, it in KNOWN.items() if re.search(name, command)), {}).get(kind, 0)

    unknown = [(*it[2:], found) for it, found in numbers.items() if len(found) > most(*it[2:])]
    assert unknown == [], "a port that this test does not know"
    assert {(it.command[-200:], it.number): got for it, (_, got) in findings.items() if got} == {}
    seen = {kind for *_, kind in numbers}
    assert seen >= {"Ray", "HTTP", "job server", "transfer"}, "the other user found what to call"


def assert_the_owner_gets_in_from(host, application):
    """By the steps in docs/security.md."""
    dashboard, client, token, files = application.run(closed_clusters.what_another_host_needs)
    env = {"RAY_AUTH_TOKEN": token} if release() >= (2, 52) else {}
    env |= {"RAY_AUTH_MODE": "token"} if (2, 52) <= release() < (2, 61) else {}
    headers = [] if env else ["--headers", json.dumps({"Authorization": f"Bearer {token}"})]
    submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", dashboard]
    shown = host.run(*submit, *headers, "--", "expr", "40", "+", "2", env=env, timeout=120)
    assert "42" in shown.splitlines()

    for name, text in files.items():
        (host.home / name).write_text(text)
        env |= {name: str(host.home / name), "RAY_USE_TLS": "1"}
    script = f"import ray; ray.init({client!r}); print(ray.get(ray.put(6)) * 7)"
    assert "42" in host.run(sys.executable, "-c", script, env=env, timeout=120).splitlines()


def test_without_encryption(application, hosts):
    """Spark encrypts here, so `encrypt=False` gives what is the default elsewhere."""
    with capture(hosts) as packets, ray_cluster(application, encrypt=False):
        application.run(closed_clusters.use_everything)
        application.run(closed_clusters.use_the_state_api_across_hosts)
        findings = what_another_user_finds(hosts, ports_of(application, hosts))
        job_servers_secret = application.run(closed_clusters.secrets)[1]
        assert_the_owner_gets_in_from(hosts[1], application)
    assert_all_are_known_and_closed(findings, encrypted=False)
    texts = [closed_clusters.MARKER, job_servers_secret]
    assert seen_in(packets, texts) == texts, "a capture can see them"


def test_when_spark_encrypts_and_a_firewall_confines_the_ports(application, hosts):
    port_range = f"{PORT_RANGE[0]}-{PORT_RANGE[-1]}"
    with capture(hosts) as packets, ray_cluster(application, port_range=port_range):
        application.run(closed_clusters.use_everything)
        findings = what_another_user_finds(hosts, ports_of(application, hosts))
        secrets = application.run(closed_clusters.secrets)
    assert_all_are_known_and_closed(findings, encrypted=True)
    assert seen_in(packets, [closed_clusters.MARKER, *secrets]) == []
    beyond = [it for it in findings if it.number not in PORT_RANGE]
    # A Ray Client session's own server is called only by the client server beside it.
    assert ["--mode=specific-server" in it.command for it in beyond] == [True]


def test_one_setting_opens_it(application, hosts):
    """Which also shows that the other user can tell an open port from a closed one."""
    with ray_cluster(application, authenticate=False, encrypt=False, max_workers=1):
        ports = [
            it
            for it in ports_of(application, hosts[:1])
            if re.search("gcs_server |dashboard.py", it.command)
        ]
        found = call(
            hosts[1], [[hosts[0].address, it.number] for it in ports if it.transport == "tcp"]
        )
    allowed = [it for _, of_one in found for it in of_one]
    assert {"POST /api/jobs/", "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo"} <= set(allowed)
