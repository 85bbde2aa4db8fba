"""How the doctor tells a refusal from an open port, against servers of the test's own."""

import contextlib
import http.server
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from ray_on_spark.diagnostics import ports
from ray_on_spark.diagnostics.ports import OPEN, REFUSED, UNKNOWN, ask_grpc, ask_http, judge

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    key, certificate = (tmp_path_factory.mktemp("tls") / it for it in ("key", "certificate"))
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext".split()  # noqa: SIM905
    command += [f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    return key, certificate


@pytest.mark.parametrize(
    ("tls", "wants_token", "state"),
    [
        (None, False, OPEN),
        (None, True, REFUSED),
        ("server only", False, OPEN),
        ("server only", True, REFUSED),
        ("mutual", False, REFUSED),
    ],
)
def test_grpc(files, tls, wants_token, state):
    def read(request, context):
        return context.abort(grpc.StatusCode.UNAUTHENTICATED, "") if wants_token else b""

    methods = {"Read": grpc.unary_unary_rpc_method_handler(read)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("S", methods)]
    )
    key, certificate = (it.read_bytes() for it in files)
    if tls:
        authority = certificate if tls == "mutual" else None
        keys = grpc.ssl_server_credentials([(key, certificate)], authority, bool(authority))
        port = server.add_secure_port(f"{HOST}:0", keys)
    else:
        port = server.add_insecure_port(f"{HOST}:0")
    server.start()
    try:
        assert ask_grpc(HOST, port, "/S/Read")[0] == state
    finally:
        server.stop(0).wait()


@contextlib.contextmanager
def answering_with_the_status_in_its_path(files):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:]))

    with http.server.HTTPServer((HOST, 0), Handler) as server:
        if files:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*reversed(files))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.mark.parametrize("is_tls", [False, True])
def test_http(files, is_tls):
    wanted = {200: OPEN, 404: OPEN, 405: OPEN, 401: REFUSED, 403: REFUSED, 503: UNKNOWN}
    with answering_with_the_status_in_its_path(is_tls and files) as port:
        assert {it: ask_http([HOST], port, "GET", f"/{it}", is_tls)[0] for it in wanted} == wanted


def test_a_port_where_nothing_listens_has_not_refused(monkeypatch):
    monkeypatch.setattr(ports, "_SECONDS_TO_LISTEN", 0)
    with socket.socket() as unused:
        unused.bind((HOST, 0))
        port = unused.getsockname()[1]
        answers = {"a": ask_grpc(HOST, port, "/S/Read"), "b": ask_http([HOST], port, "GET", "/")}
    assert [state for state, _ in answers.values()] == [UNKNOWN, UNKNOWN]
    assert judge(answers, None).outcome == "warning"
    assert "report it as a bug" in judge(answers | {"c": (OPEN, "")}, None).fix
