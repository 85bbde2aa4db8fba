"""The driver's calls to its head, when another program has the socket's path."""

import pickle
import threading
from multiprocessing.connection import Listener
from types import SimpleNamespace

import pytest

from ray_on_spark.control.ray_client import HeadUnavailable
from ray_on_spark.driver.head import Head
from ray_on_spark.node.head.proxy import CALL, REPLY, receive_signed, send_signed


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def call_answered_by(answer, folder):
    spec = SimpleNamespace(secret="ours", ports={"ray_client_server_port": 0})
    process = SimpleNamespace(spec=spec, folder=SimpleNamespace(proxy_socket=folder / "p"))
    process.upload_reports = None

    def serve():
        with listener.accept() as connection:
            answer(connection)

    with Listener(str(folder / "p"), "AF_UNIX") as listener:
        threading.Thread(target=serve, daemon=True).start()
        return Head(process, 0).start_service("dashboard")


def test_the_head_is_understood(tmp_path):
    def answer(connection):
        send_signed(connection, (receive_signed(connection, "ours", CALL), None), "ours", REPLY)

    assert call_answered_by(answer, tmp_path) == ("start_service", ("dashboard",))


@pytest.mark.parametrize("forgery", ["unsigned", "another secret", "the call itself"])
def test_nothing_from_another_user_is_unpickled(tmp_path, forgery):
    harm = Touch(tmp_path / "ran"), None

    def answer(connection):
        call = connection.recv_bytes()
        if forgery == "another secret":
            send_signed(connection, harm, "theirs", REPLY)
        else:
            connection.send_bytes(pickle.dumps(harm) if forgery == "unsigned" else call)

    with pytest.raises(HeadUnavailable, match="does not have this cluster's secret"):
        call_answered_by(answer, tmp_path)
    assert not (tmp_path / "ran").exists()
