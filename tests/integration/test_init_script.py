"""A global cluster as a host's init script starts it, and as its monitoring finds it."""

import json
import os
import stat
import subprocess

import pytest
import requests

from ray_on_spark import attach
from tests.support.clusters import processes_of
from tests.support.drivers import script
from tests.support.leaks import nothing_left
from tests.support.waiting import wait_until

LAST_LINE = """
    setup_global_ray_cluster(
        max_worker_nodes=1, min_worker_nodes=0, is_blocking=False,
        head_node_options={"dashboard_port": 8265},
    )
"""
WITHOUT_A_DASHBOARD = LAST_LINE.replace('"dashboard_port": 8265', '"include_dashboard": False')


def serving(log):
    wait_until(lambda: "goes on serving" in log.read_text(), log.read_text, timeout=120)


@pytest.mark.slow
def test_it_serves_at_rays_usual_paths_until_it_is_shut_down(tmp_path):
    log, usual = tmp_path / "log", tmp_path / "ray"
    with nothing_left(within=20), script(LAST_LINE, log, RAY_TMPDIR=str(tmp_path)) as owner:
        serving(log)
        assert requests.get("http://127.0.0.1:8265/", timeout=30).ok
        cluster = attach()
        cluster.scale(1)
        cluster.wait_for_workers(1, timeout=60)

        discovery = usual / "prom_metrics_service_discovery.json"

        def targets():
            return json.loads(discovery.read_text())[0]["targets"] if discovery.exists() else []

        wait_until(lambda: len(targets()) == 4, "two nodes, the autoscaler and the dashboard")
        assert {"127.0.0.1:44217", "127.0.0.1:44227"} <= set(targets())
        assert (usual / "session_latest/logs/gcs_server.out").exists(), "the head's, not a worker's"
        folder = (usual / "session_latest").resolve().parents[1]
        ours = [it for it in folder.iterdir() if not it.name.startswith(("ray", "tmp"))]
        assert [it for it in ours if stat.S_IMODE(it.stat().st_mode) & 0o077] == []
        if os.getuid() == 0:
            # From within, since pytest's own folder is closed to other users.
            subprocess.run(["cat", discovery.resolve().name], user="nobody", cwd=usual, check=True)
            assert subprocess.run(["ls", folder / "ray"], user="nobody").returncode != 0

        cluster.close()
        assert owner.wait(60) == 0
    assert not usual.exists()


@pytest.mark.slow
def test_a_failure_before_the_scripts_last_line_is_its_exit_code_too(tmp_path):
    unaware = """
    cluster = active_cluster()
    processes_of("head", "gcs_server")[0].kill()
    wait_until(lambda: cluster.is_shutdown, "the failure")
    print("The last line ran.")
    """
    with nothing_left(within=20), script(WITHOUT_A_DASHBOARD + unaware, tmp_path / "log") as owner:
        assert owner.wait(120) == 1
    assert "The last line ran." in (tmp_path / "log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "code"),
    [
        (lambda owner: owner.terminate(), -15),
        (lambda _: processes_of("head", "gcs_server")[0].kill(), 1),
    ],
    ids=["signalled", "failed"],
)
def test_it_does_not_exit_as_a_success_otherwise(tmp_path, end, code):
    with nothing_left(within=20), script(WITHOUT_A_DASHBOARD, tmp_path / "log") as owner:
        serving(tmp_path / "log")
        end(owner)
        assert owner.wait(60) == code
