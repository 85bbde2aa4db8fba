"""Calls each port of the doctor's own cluster with no credentials, and sees that it refuses.

Every request only reads, and no answer's content is kept.
"""

from __future__ import annotations

import os
import socket
import ssl
import sys
import time
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
import ray.cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..node.spec import HEAD, join_address
from .on_hosts import agent_port  # by name, or the whole module would be pickled
from .report import Finding
from .trial_cluster import TrialCluster

REFUSED, OPEN, UNKNOWN = "refused", "OPEN", "unknown"
Answer = tuple[str, str]  # one of those three, and how it showed

_SECONDS_FOR_AN_ANSWER = 10.0
_SECONDS_TO_LISTEN = 20.0  # a node's agents come up after its raylet
_GCS_CALL = "/ray.rpc.NodeInfoGcsService/GetAllNodeInfo"
_RAYLET_CALL = "/ray.rpc.NodeManagerService/GetResourceLoad"
_CLIENT_CALL = "/ray.rpc.RayletDriver/ClusterInfo"
_CLIENT_PING = b"\x08\x06"  # the request of that call whose type is PING
# Our HTTP guard admits the owner's own programs on the same host, and the doctor is one of those.
# It does not admit a forwarded request, so this header makes the doctor look like another user.
_HEADERS = {"User-Agent": "ray-on-spark doctor", "Forwarded": "for=unknown"}
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\x04\0\0\0\0\0"

# The worker's agents are called from its own host, which does not have this package.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


def check_ports(trial: TrialCluster) -> Finding:
    cluster, worker = trial.cluster, trial.worker().node_id
    nodes = trial.ray_nodes()
    raylet = nodes[worker]["NodeManagerAddress"], nodes[worker]["NodeManagerPort"]
    calls: dict[str, Callable[[], Answer]] = {
        "GCS": lambda: ask_grpc(*_split(cluster.address), _GCS_CALL),
        "Ray Client": lambda: ask_grpc(*_split(cluster.client_address), _CLIENT_CALL, _CLIENT_PING),
        "Worker's raylet": lambda: ask_grpc(*raylet, _RAYLET_CALL),
        "Job server": lambda: _ask_job_server(cluster.job_server_url),
    }
    if trial.config.dashboard:
        calls["Dashboard's Jobs API"] = lambda: _ask_dashboard(trial)
    answers = {service: _or_unknown(call) for service, call in calls.items()}
    for whose, agents in (
        ("Head's", ask_agents(trial.run_id, nodes[HEAD])),
        ("Worker's", _ask_agents_on_their_host(trial.run_id, nodes[worker])),
    ):
        answers |= {f"{whose} {service}": answer for service, answer in agents.items()}
    return judge(answers, _opened_by(trial))


def judge(answers: dict[str, Answer], opened_by: str | None) -> Finding:
    """Sums up the answers. `opened_by` names the setting that turned authentication off."""
    detail = "\n".join(f"{service}: {state} ({how})" for service, (state, how) in answers.items())
    states = {state for state, _ in answers.values()}
    if OPEN in states and opened_by:
        return Finding(
            "failed",
            f"{detail}\nYou opened the cluster with {opened_by}: whoever reaches it can run code.",
            f"Remove {opened_by}, unless you trust all who can reach these hosts.",
        )
    if OPEN in states:
        fix = "Let only those whom you trust reach these hosts, and report it as a bug."
        return Finding("failed", detail, fix)
    return Finding("warning" if UNKNOWN in states else "ok", detail)


def ask_grpc(host: str, port: int, method: str, request: bytes = b"") -> Answer:
    import grpc

    address, options = join_address(host, port), [("grpc.enable_http_proxy", 0)]

    def code_of(channel: Any) -> str:
        with channel:
            try:
                channel.unary_unary(method)(request, timeout=_SECONDS_FOR_AN_ANSWER)
            except grpc.RpcError as error:
                return str(error.code().name)
        return "OK"

    if not _first_to_listen([host], port):
        return UNKNOWN, f"nothing listens at {address}"
    code = code_of(grpc.insecure_channel(address, options))
    if code == "UNAVAILABLE":
        # The port refuses plain text. It is closed only if it also demands a client certificate.
        if (certificate := _certificate_if_let_in(host, port)) is None:
            return REFUSED, "in plain text, and in TLS without a certificate"
        authority = os.environ.get("RAY_TLS_CA_CERT")
        trusted = grpc.ssl_channel_credentials(
            Path(authority).read_bytes() if authority else certificate
        )
        code = code_of(grpc.secure_channel(address, trusted, options))
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return REFUSED, f"gRPC {code}"
    return OPEN if code == "OK" else UNKNOWN, f"gRPC {code}"


def ask_http(hosts: list[str], port: int, method: str, path: str, is_tls: bool = False) -> Answer:
    """Calls the first of `hosts` that listens, with no proxy and no redirect."""
    if not (host := _first_to_listen(hosts, port)):
        return UNKNOWN, f"nothing listens on port {port}"
    connection = (
        HTTPSConnection(host, port, context=_trusting_any_server())
        if is_tls
        else HTTPConnection(host, port)
    )
    connection.timeout = _SECONDS_FOR_AN_ANSWER
    try:
        connection.request(method, path, headers=_HEADERS)
        status = connection.getresponse().status
    except (OSError, HTTPException) as error:
        return UNKNOWN, repr(error)
    finally:
        connection.close()
    if status in (401, 403):
        return REFUSED, f"HTTP {status}"
    # Even "not found" and "wrong method" show that the request got past any guard.
    return OPEN if status < 300 or status in (404, 405) else UNKNOWN, f"HTTP {status}"


def ask_agents(run_id: str, node: dict[str, Any]) -> dict[str, Answer]:
    """Calls the ports of Ray's agents. Run it on the node's host: some listen only on loopback."""
    hosts = [node["NodeManagerAddress"], "127.0.0.1"]
    agent = node.get("DashboardAgentListenPort") or agent_port(run_id, node["NodeID"])
    services = {
        "agent": (agent, "/api/job_agent/jobs/"),
        "runtime environment agent": (node.get("RuntimeEnvAgentPort"), "/get_runtime_envs_info"),
        "metrics": (node.get("MetricsExportPort"), "/metrics"),
    }
    return {
        service: ask_http(hosts, port, "GET", path) if port else (UNKNOWN, "its port was not found")
        for service, (port, path) in services.items()
    }


def _ask_agents_on_their_host(run_id: str, node: dict[str, Any]) -> dict[str, Answer]:
    place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    task = ray.remote(num_cpus=0, scheduling_strategy=place)(ask_agents)
    try:
        return dict(ray.get(task.remote(run_id, node), timeout=3 * _SECONDS_TO_LISTEN + 10))
    except ray.exceptions.RayError as error:
        return {"agents": (UNKNOWN, f"no task could ask them: {type(error).__name__}")}


def _ask_job_server(url: str) -> Answer:
    host, port = _split(url)
    return ask_http([host], port, "POST", "/query_nodes", url.startswith("https://"))


def _ask_dashboard(trial: TrialCluster) -> Answer:
    # The link waits until the dashboard is up. It is not called, since it may lead to a proxy.
    if not (trial.cluster.dashboard_link and trial.dashboard_url):
        return UNKNOWN, "the dashboard did not start"
    host, port = _split(trial.dashboard_url)
    chosen = trial.config.dashboard_host
    hosts = [chosen] if chosen and chosen not in ("0.0.0.0", "::") else [host, "127.0.0.1"]
    return ask_http(hosts, port, "GET", "/api/jobs/")


def _opened_by(trial: TrialCluster) -> str | None:
    if trial.config.authenticate is not None:  # it overrules the variable
        return None if trial.config.authenticate else "authenticate=False"
    is_disabled = os.environ.get("RAY_AUTH_MODE", "").strip().lower() == "disabled"
    return "RAY_AUTH_MODE=disabled" if is_disabled else None


def _or_unknown(call: Callable[[], Answer]) -> Answer:
    try:
        return call()
    except Exception as error:
        return UNKNOWN, " ".join(str(error).split())


def _split(address: str) -> tuple[str, int]:
    parts = urlsplit(address if "://" in address else f"//{address}")
    return parts.hostname or "", parts.port or 0


def _first_to_listen(hosts: list[str], port: int) -> str | None:
    deadline = time.monotonic() + _SECONDS_TO_LISTEN
    while True:
        for host in hosts:
            try:
                socket.create_connection((host, port), _SECONDS_FOR_AN_ANSWER).close()
            except OSError:
                continue
            return host
        if time.monotonic() > deadline:
            return None
        time.sleep(0.2)


def _certificate_if_let_in(host: str, port: int) -> bytes | None:
    """The server's certificate, if the server keeps talking to a TLS client that has none."""
    context = _trusting_any_server()
    context.set_alpn_protocols(["h2"])
    with socket.create_connection((host, port), _SECONDS_FOR_AN_ANSWER) as plain:
        try:
            with context.wrap_socket(plain) as secured:
                certificate = secured.getpeercert(binary_form=True) or b""
                # In TLS 1.3 the client's handshake ends before the server has judged it.
                secured.sendall(_HTTP2_GREETING)
                is_let_in = bool(secured.recv(1))
        except (ssl.SSLError, ConnectionError):
            return None
    return ssl.DER_cert_to_PEM_cert(certificate).encode() if is_let_in else None


def _trusting_any_server() -> ssl.SSLContext:
    """Safe here, since nothing secret is sent."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
