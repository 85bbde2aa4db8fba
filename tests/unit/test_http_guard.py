"""Who is let in at an HTTP port that Ray leaves open."""

import base64
import os
import socket
from email.message import Message

import pytest

from ray_on_spark.node.ray_compat import http_guard
from ray_on_spark.node.ray_compat.http_guard import HttpGuard, is_own_user
from ray_on_spark.node.ray_compat.http_servers import _guarded
from ray_on_spark.node.ray_compat.installation import UnsupportedRay

GUARD = HttpGuard("the-token", "the-key")
FAR = ("192.0.2.1", 5), ("192.0.2.2", 6)
PASSWORD = {"Authorization": "Basic " + base64.b64encode(b"me:the-token").decode()}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def admits(method="GET", path="/api/jobs/", headers=None, ends=FAR, has_key=False):
    message = Message()
    for name, value in (headers or {}).items():
        message[name] = value
    return GUARD.admits(method, path, message, ends, has_key)


@pytest.fixture(params=["127.0.0.1", "::1"])
def server(request):
    family = socket.AF_INET6 if ":" in request.param else socket.AF_INET
    try:
        listener = socket.create_server((request.param, 0), family=family)
    except OSError:
        pytest.skip("no IPv6")
    with listener:
        yield listener


def ends_of(accepted):
    return accepted.getpeername(), accepted.getsockname()


@pytest.fixture
def own_ends(server):
    with socket.create_connection(server.getsockname()[:2]), server.accept()[0] as accepted:
        yield ends_of(accepted)


@pytest.mark.parametrize("header", ["Authorization", "X-Ray-Authorization"])
def test_the_token_may_do_anything(header):
    assert admits("POST", headers={header: "Bearer the-token"})


@pytest.mark.parametrize("given", ["", "Bearer ", "Bearer the-toke", "Basic !", "Bearer \udcff"])
def test_a_caller_from_afar_without_it_is_refused(given):
    assert not admits(headers={"Authorization": given})


CHANGES = [("POST", "/api/jobs/"), ("PUT", "/api/serve/applications/"), ("DELETE", "/api/jobs/a")]
ACTS = [
    "/api/actors/kill?actor_id=1",
    "/api/actors/%6bill",
    "/memory_profile?pid=1",
    "/worker/traceback?pid=1",
    "/task/cpu_profile",
    "/api/v0/logs?glob=%2E%2E/*",
    "/api/v0/logs?glob=/etc/*",
]


@pytest.mark.parametrize(
    "way", [{"has_key": True}, {"headers": {"Authorization": "Bearer the-key"}}]
)
def test_the_links_key_may_only_look(way):
    assert admits(**way) and admits(path="/api/v0/logs?glob=*raylet*", **way)
    assert not any(admits(*it, **way) for it in CHANGES)
    assert [it for it in ACTS if admits(path=it, **way)] == []


def test_a_browser_with_the_password_has_all_of_the_dashboard_and_submits_nothing():
    assert all(admits(path=it, headers=PASSWORD) for it in ACTS)
    assert not any(admits(*it, headers=PASSWORD) for it in CHANGES)


def test_the_key_is_a_whole_first_part_of_the_path():
    paths = ["/the-key/a/b", "/the-key//a", "/the-key/", "/the-key", "/the-keys/a", "/a/the-key"]
    assert list(map(GUARD.without_key, paths)) == ["/a/b", "/a", "/", "", None, None]


def test_the_owners_programs_need_nothing(own_ends):
    assert admits("POST", ends=own_ends)


@pytest.mark.parametrize(
    "headers", [{"User-Agent": "Mozilla/5.0"}, {"origin": "null"}, {"X-Forwarded-For": "192.0.2.1"}]
)
def test_the_owners_browser_and_proxy_act_for_others(own_ends, headers):
    assert not admits(headers=headers, ends=own_ends)


def test_a_host_without_linuxs_tables_asks_each_process(own_ends, monkeypatch, tmp_path):
    monkeypatch.setattr(http_guard, "_SOCKET_TABLES", [tmp_path / "none"])
    assert (is_own_user(*own_ends), is_own_user(*FAR)) == (True, False)


@as_root
def test_another_user_is_refused_also_once_it_has_hung_up(server):
    os.seteuid(65534)
    try:
        caller = socket.socket(server.family)
    finally:
        os.seteuid(0)
    caller.connect(server.getsockname())
    with caller, server.accept()[0] as accepted:
        ends = ends_of(accepted)
        assert not is_own_user(*ends)
        caller.close()
        assert not is_own_user(*ends), "Linux now lists its socket as root's"


def test_a_raylet_whose_agents_cannot_be_guarded_does_not_start():
    command = ["/ray/raylet", "--dashboard_agent_command=python -u agent.py"]
    with pytest.raises(UnsupportedRay, match="agents have another form"):
        _guarded(command)
