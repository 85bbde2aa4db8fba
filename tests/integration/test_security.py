"""What the owner of a closed cluster can still do. `make test-ray` runs this on any Ray."""

import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
import ray
import requests

from ray_on_spark import (
    StartupError,
    setup_global_ray_cluster,
    shutdown_ray_cluster,
    start_cluster,
    to_ray,
    to_spark,
)
from ray_on_spark.api import active_cluster
from ray_on_spark.driver.active import set_aside
from ray_on_spark.driver.auth import ray_token
from ray_on_spark.node.ray_compat.installation import release
from tests.support import another_user
from tests.support.browser import browser_page, prefixing_proxy
from tests.support.certificates import set_all, users_tls
from tests.support.clusters import SMALL, head_folder, node_id_task, small_cluster, workers
from tests.support.databricks import databricks_runtime
from tests.support.drivers import script
from tests.support.hosts import standalone_cluster
from tests.support.sparks import spark_session

pytestmark = pytest.mark.slow

BARE_INIT = "import ray; print(ray.init().address_info['gcs_address'])"


@pytest.fixture(scope="class")
def spark():
    """It ends with the class, since the tests after it start other sessions."""
    with spark_session("local[2]") as session:
        yield session


class TestOnOneHost:
    @pytest.mark.skipif(release() >= (2, 52), reason="Ray's own dashboard asks for the token")
    def test_the_dashboards_link_opens_in_a_browser_also_through_a_proxy(self, spark):
        with small_cluster(spark, max_workers=1, dashboard=True) as cluster, browser_page() as page:
            link, (node,) = urlsplit(cluster.dashboard_link), workers(cluster)
            origin = f"http://{link.netloc}"
            with prefixing_proxy(origin) as proxy:
                for base in (origin, proxy):
                    page.goto(f"{base}{link.path}#/cluster")
                    page.get_by_text(node.ray_node_id[:5]).first.wait_for(timeout=60_000)
                assert requests.get(f"{proxy}/api/jobs/").status_code == 401
            browser = {"User-Agent": "Mozilla/5.0"}
            signed_in = {"headers": browser, "auth": ("", ray_token.find_or_make()[0])}
            assert requests.get(f"{origin}/api/jobs/", headers=browser).status_code == 401
            assert requests.get(f"{origin}/api/jobs/", **signed_in).json()[0]["type"] == "DRIVER"
            afar, job = {"X-Forwarded-For": "192.0.2.1"}, {"entrypoint": "true"}
            posted = requests.post(f"{cluster.dashboard_link}/api/jobs/", json=job, headers=afar)
            assert posted.status_code == 401, "whoever has the link can only look"

    @pytest.mark.skipif(release() < (2, 54), reason="a replica has no port of its own")
    def test_a_serve_replicas_port_asks_for_the_token(self, spark):
        serve = pytest.importorskip("ray.serve")

        @serve.deployment(ray_actor_options={"num_cpus": 0})
        def model():
            return os.getpid()

        @ray.remote(num_cpus=0)
        def over_grpc(handle):
            return handle.options(_by_reference=False).remote().result(timeout_s=60)

        with small_cluster(spark, max_workers=1):
            serve.start(proxy_location="Disabled")
            process_id = ray.get(over_grpc.remote(serve.run(model.bind())))
            ports = [it[-1] for it in another_user.listening() if it[0] == process_id]
            methods = ["/ray.serve.ASGIService/HandleRequest"]
            assert [another_user.try_port("127.0.0.1", it, methods) for it in ports] == [
                ("gRPC", [])
            ] * 2
            serve.shutdown()

    def test_another_process_joins_a_global_cluster_by_the_printed_step(self, spark, capfd):
        bare = dict(os.environ)
        address, _ = setup_global_ray_cluster(
            max_worker_nodes=1,
            min_worker_nodes=0,
            is_blocking=False,
            head_node_options={"include_dashboard": False},
        )
        try:
            step = re.search(r"`(source \S+)`", capfd.readouterr().err)
            assert bool(step) == (release() < (2, 61))
            command = ["bash", "-c", f'{step[1] if step else ":"} && "$0" -c "$1"']
            done = subprocess.run(
                [*command, sys.executable, BARE_INIT], env=bare, capture_output=True, text=True
            )
            assert address in done.stdout.splitlines(), done.stderr
        finally:
            shutdown_ray_cluster()

    def test_a_process_that_attached_can_start_a_ray_of_its_own_afterwards(self, spark):
        program = (
            "import ray, ray_on_spark; print(ray_on_spark.attach().address, flush=True); input();"
            "ray.init(num_cpus=1, include_dashboard=False); print(ray.get(ray.put(7)) * 6)"
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": dict(os.environ)}
        with small_cluster(spark, connect=False, min_workers=0, encrypt=True) as cluster:
            other = subprocess.Popen([sys.executable, "-c", program], text=True, **pipes)
            assert other.stdout.readline().strip() == cluster.address
        assert "42" in other.communicate("\n")[0].splitlines()

    def test_one_process_moves_between_closed_open_and_encrypted_clusters(self, spark):
        """Ray reads its variables only once, unless it is told to read them again."""
        with small_cluster(spark, max_workers=1, encrypt=True) as outer:
            assert requests.get(outer.status_page_link).ok
            with set_aside(), start_cluster(max_workers=1, authenticate=False, **SMALL) as inner:
                ray.init()
                assert ray.get(node_id_task().remote()) == workers(inner)[0].ray_node_id
            assert ray.get(node_id_task().remote()) == workers(outer)[0].ray_node_id
        assert active_cluster() is None


def test_variables_that_the_user_has_unset_do_not_keep_ray_out_of_the_next_cluster(tmp_path):
    """In a process of its own, since a `ray.init()` with the wrong settings never returns."""
    text = """
        def use_a_cluster(**settings):
            with start_cluster(min_workers=0, max_workers=1, dashboard=False, **settings):
                ray.init()
                assert ray.get(ray.put(7)) == 7

        for name in [it for it in os.environ if it.startswith(("RAY_USE_TLS", "RAY_TLS_"))]:
            del os.environ[name]  # Ray read them when it was imported
        use_a_cluster()
        os.environ["RAY_AUTH_MODE"] = "disabled"
        use_a_cluster()
        del os.environ["RAY_AUTH_MODE"]
        use_a_cluster()
    """
    with script(text, tmp_path / "log", **users_tls(tmp_path, "127.0.0.1")) as process:
        assert process.wait(150) == 0, (tmp_path / "log").read_text()


def test_on_databricks_the_notebook_shows_the_link_with_its_key():
    with (
        databricks_runtime() as runtime,
        spark_session("local[2]", runtime.conf) as spark,
        small_cluster(spark, connect=False, min_workers=0, dashboard=True) as cluster,
    ):
        path = urlsplit(cluster.dashboard_link).path
        key = "[0-9a-f]{32}/" if release() < (2, 52) else ""
        assert re.fullmatch(rf"/driver-proxy/o/[^/]+/[^/]+/\d+/{key}", path)
        assert f'href="{path}"' in "".join(runtime.displayed)


def test_the_users_own_tls_files_on_the_driver_alone(tmp_path, monkeypatch):
    with (
        standalone_cluster() as site,
        spark_session(site.master_url, site.conf(), executors=2) as spark,
    ):
        addresses = [it.address for it in site.hosts]
        set_all(monkeypatch, users_tls(tmp_path, site.driver_address, "127.0.0.1", *addresses))
        with small_cluster(spark, max_workers=1) as cluster:
            assert (head_folder(cluster).tls / "node.key").resolve() == tmp_path / "node.key"
            assert to_spark(to_ray(spark.range(100))).count() == 100

        set_all(monkeypatch, users_tls(tmp_path, site.driver_address, "127.0.0.1"))
        refusal = pytest.raises(StartupError, match="RAY_TLS_SERVER_CERT is not valid for 10")
        with refusal, small_cluster(spark, max_workers=1):
            pass
