"""A script for a test's own hosts: lists what listens on one, or calls ports with no credentials.

another_user.py list
another_user.py call '[[address, port], ...]'
"""

import contextlib
import encodings.idna  # noqa: F401  (another user may not be able to read this Python's files)
import http.client
import importlib
import json
import os
import pkgutil
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

NOBODY = 65534
_HTTP2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_JOB = json.dumps({"entrypoint": "true"})
_REQUESTS = [
    *(("POST", it, _JOB) for it in ("/api/jobs/", "/api/job_agent/jobs/")),
    *(("POST", it, "") for it in ("/get_or_create_runtime_env", "/get_runtime_envs_info")),
    *(("POST", it, "{}") for it in ("/status", "/logs", "/certificate", "/create_node")),
    *(("GET", it, None) for it in ("/", "/metrics", "/logs/", "/nodes?view=summary")),
    *(("GET", it, None) for it in ("/api/jobs/", "/api/v0/runtime_envs", "/api/v0/logs")),
    ("GET", "/api/serve/applications/", None),
]


def listening():
    found = []
    for it in psutil.net_connections("inet"):
        is_udp = it.type == socket.SOCK_DGRAM
        if it.status == "LISTEN" or (is_udp and not it.raddr):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(it.pid)
                if process.name() != "java":
                    command = " ".join(process.cmdline())
                    found.append([it.pid, command, "udp" if is_udp else "tcp", *it.laddr])
    return found


def grpc_methods():
    """All that this Ray defines."""
    from ray.core import generated

    names = [it.name for it in pkgutil.iter_modules(generated.__path__) if it.name[-4:] == "_pb2"]
    modules = [importlib.import_module(f"{generated.__name__}.{it}") for it in names]
    services = [it for module in modules for it in module.DESCRIPTOR.services_by_name.values()]
    return [f"/{service.full_name}/{it.name}" for service in services for it in service.methods]


def first_reply(connection, greeting):
    connection.settimeout(20)
    with connection, contextlib.suppress(ConnectionError, ssl.SSLError):
        connection.sendall(greeting)
        return connection.recv(4096)
    return b""


def tls_context():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2", "http/1.1"])
    return context


def try_http(connect):
    got = []
    for method, path, body in _REQUESTS:
        with contextlib.closing(connect()) as connection:
            connection.request(method, path, body, {"User-Agent": "another user"})
            reply = connection.getresponse()
            # The dashboard's empty page, which asks for the token, is the same in every Ray.
            is_login = path == "/" and b"<title>Ray Dashboard</title>" in reply.read()
            if reply.status not in (401, 403, 404, 405) and not is_login:
                got.append(f"{method} {path}")
    return got


def try_grpc(address, port, methods):
    """In plain text. On a port that is open, it stops at the first method that only reads."""
    import grpc

    refusals = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNIMPLEMENTED)

    def answers(method):
        try:
            channel.unary_unary(method)(b"", timeout=20)
        except grpc.RpcError as error:
            return error.code() not in refusals
        return True

    with grpc.insecure_channel(f"{address}:{port}") as channel:
        reading = [it for it in methods if it.endswith(("/GetAllNodeInfo", "/GetNodeStats"))]
        return list(filter(answers, reading)) or list(filter(answers, methods))


def try_port(address, port, methods):
    """Its protocol, and what it let the caller do. A port may close at any moment."""
    try:
        found = identify_and_try(address, port, methods)
    except (OSError, http.client.HTTPException) as error:
        found = f"unknown: {error!r}", []
    try:
        socket.create_connection((address, port), 20).close()
    except ConnectionRefusedError:
        return "refused", []
    return found


def identify_and_try(address, port, methods):
    def connect():
        return socket.create_connection((address, port), 20)

    # TLS 1.3 tells a caller only after the handshake that its certificate is missing.
    try:
        secured = tls_context().wrap_socket(connect())
    except ssl.SSLError as error:
        if "ALERT" in (error.reason or ""):
            return "mutual TLS", []
    except OSError:
        pass
    else:
        if secured.selected_alpn_protocol() == "h2":
            return "mutual TLS", ["HTTP/2"] if first_reply(secured, _HTTP2) else []
        secured.close()
        options = {"timeout": 20, "context": tls_context()}
        return "HTTPS", try_http(lambda: http.client.HTTPSConnection(address, port, **options))
    if first_reply(connect(), _HTTP2)[3:9] == _HTTP2[-6:]:
        return "gRPC", try_grpc(address, port, methods)
    if first_reply(connect(), b"GET / HTTP/1.0\r\nUser-Agent: a\r\n\r\n").startswith(b"HTTP/"):
        return "HTTP", try_http(lambda: http.client.HTTPConnection(address, port, timeout=20))
    with connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(bytes(64))
        if len(replies.read()) == 64:  # a challenge and a proof, and then it hangs up
            return "transfer", []
    return "unknown", []


if __name__ == "__main__":
    if sys.argv[1] == "list":
        print(json.dumps(listening()))
    else:
        import grpc._channel  # noqa: F401  (which gRPC would import only when it is needed)

        known = grpc_methods()
        os.setgid(NOBODY)
        os.setuid(NOBODY)
        with ThreadPoolExecutor(8) as pool:
            print(
                json.dumps(list(pool.map(lambda it: try_port(*it, known), json.loads(sys.argv[2]))))
            )
