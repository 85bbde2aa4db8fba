"""What closes and encrypts a cluster, by Ray's release, the settings and the user's variables."""

import contextlib
import copy
import os
import pickle
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from pyspark.serializers import CloudPickleSerializer

from ray_on_spark import ConfigError
from ray_on_spark.config.model import ClusterConfig
from ray_on_spark.driver.auth.certificates import addresses_in
from ray_on_spark.driver.auth.client_address import ClientAddress
from ray_on_spark.driver.auth.security import Security
from ray_on_spark.node import ports, tls
from ray_on_spark.node.folder import NodeFolder
from ray_on_spark_server.wire import AskCertificate
from tests.support.certificates import set_all, users_tls

RELEASES = [(2, 37), (2, 51), (2, 52), (2, 60), (2, 61)]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [it for it in os.environ if it.startswith(("RAY_AUTH", "RAY_TLS", "RAY_USE_TLS"))]:
        monkeypatch.delenv(name)


def security(release=(2, 37), conf=None, **settings):
    jobs = SimpleNamespace(driver_addresses=lambda: ("driver.example", ""))
    spark = SimpleNamespace(ray_release=release, conf=conf or {}, head_host="10.0.0.1", jobs=jobs)
    return Security("id", ClusterConfig(**settings), spark)


def ask(address, own=None):
    return AskCertificate(node_id="worker-1", attempt="0", names=[address, "a-host"], own=own)


@pytest.mark.parametrize("mode", ["", "token"])
@pytest.mark.parametrize("release", RELEASES)
def test_every_release_is_closed(release, mode, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", mode)
    found = security(release)
    assert (found.ray_checks_token, found.ray_has_tls) == (release >= (2, 52), release < (2, 52))
    assert (bool(found.read_key), found.encrypts) == (release < (2, 61), False)


@pytest.mark.parametrize("release", RELEASES)
def test_the_setting_or_rays_variable_opens_it_and_the_setting_wins(release, monkeypatch):
    opened = [security(release, authenticate=False)]
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    opened.append(security(release))
    assert {(it.token, it.read_key, it.ray_has_tls) for it in opened} == {(None, None, False)}
    closed = security(release, authenticate=True)
    mode = closed.for_this_process(NodeFolder("/head")).get("RAY_AUTH_MODE")
    assert closed.token and mode == ("token" if release >= (2, 52) else None)


@pytest.mark.parametrize("key", ["network.crypto.enabled", "ssl.rpc.enabled"])
def test_it_is_encrypted_when_spark_is(key):
    conf = {f"spark.{key}": "true"}
    found = [security((2, 61), conf), security((2, 61), encrypt=True)]
    assert all(it.ray_has_tls and it.for_rows() and it.job_servers_authority for it in found)
    assert not security((2, 61), conf, encrypt=False).ray_has_tls


def test_each_node_has_a_key_and_each_cluster_an_authority_of_its_own():
    one, other = security(), security()
    a, b, c = (it.for_worker(ask("10.0.0.2")).files for it in (one, one, other))
    assert addresses_in(a[tls.CERTIFICATE]) == ["10.0.0.2", "a-host"]
    assert a[tls.KEY] != b[tls.KEY]
    assert a[tls.AUTHORITY] == b[tls.AUTHORITY] != c[tls.AUTHORITY]


def test_a_worker_gets_the_users_files_only_if_it_has_none_and_they_name_it(tmp_path, monkeypatch):
    set_all(monkeypatch, users_tls(tmp_path, "10.0.0.1", "10.0.0.2"))
    found, certificate = security((2, 61)), (tmp_path / "node.crt").read_text()
    assert found.encrypts
    assert found.for_worker(ask("10.0.0.2")).files[tls.CERTIFICATE] == certificate
    assert found.for_worker(ask("10.0.0.2", certificate)).files == {}
    refused = found.for_worker(ask("10.0.0.3"))
    assert "not valid for 10.0.0.3" in refused.problem and refused.files == {}


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({tls.KEY: ""}, "RAY_TLS_SERVER_KEY is not"),
        ({tls.AUTHORITY: "/nowhere"}, "RAY_TLS_CA_CERT names no readable file"),
        ({tls.KEY: __file__}, "with its unencrypted key"),
        ({}, "not valid for 10.0.0.1"),
    ],
)
def test_a_mistake_in_the_users_files_is_named_at_once(change, told, tmp_path, monkeypatch):
    set_all(monkeypatch, users_tls(tmp_path, "10.0.0.9") | change)
    with pytest.raises(ConfigError, match=told):
        security()


def test_tls_on_executors_alone_is_refused():
    with pytest.raises(ConfigError, match="in this process is not"):
        security(conf={"spark.executorEnv.RAY_USE_TLS": "1"})


def test_another_clusters_variables_are_not_taken_for_the_users(monkeypatch):
    set_all(monkeypatch, tls.variables(NodeFolder("/tmp/ros-0123abcd")))
    assert security().users_files == {}


def test_a_client_address_holds_the_key_only_for_spark(tmp_path):
    variables = users_tls(tmp_path, "10.0.0.1")
    address, key = ClientAddress.of("ray://a:1", variables), (tmp_path / "node.key").read_text()
    assert b"PRIVATE" not in pickle.dumps(address) and type(copy.deepcopy(address)) is str
    for_spark = CloudPickleSerializer().dumps(address)
    (tmp_path / "node.key").unlink()  # as on another host
    task = (
        "import os, pickle, sys; print(pickle.load(sys.stdin.buffer), os.environ['RAY_USE_TLS']);"
        "print(open(os.environ['RAY_TLS_SERVER_KEY']).read(), end='')"
    )
    done = subprocess.run([sys.executable, "-IS", "-c", task], input=for_spark, capture_output=True)
    assert done.stdout.decode() == f"ray://a:1 1\n{key}", done.stderr


@pytest.mark.parametrize("given", ["20000-20199", " 20000 - 20199", "20000:20199", [20000, 20199]])
def test_a_port_range_as_users_type_it(given):
    assert ClusterConfig(port_range=given).port_range == (20000, 20199)


@pytest.mark.parametrize("given", [20000, "20000-20100", "80-2000", "30000-20000", "65000-70000"])
def test_a_bad_port_range_is_named(given):
    with pytest.raises(ConfigError, match="port_range: give"):
        ClusterConfig(port_range=given)


def test_two_nodes_never_reserve_one_port_and_a_server_can_take_it():
    one, other = (ports.PortReservations("127.0.0.1", range(21000, 21002)) for _ in range(2))
    with contextlib.closing(one), contextlib.closing(other):
        assert {one.reserve(), other.reserve()} == {21000, 21001}
        with pytest.raises(ports.NoFreePort, match="Widen port_range"):
            other.reserve()
        socket.create_server(("127.0.0.1", 21000)).close()
