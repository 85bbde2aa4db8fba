"""Whatever part breaks, a job that needs it ends with the real cause, and never as a success."""

import json
import re

import pytest

from tests.support.breaking import CAUSE, breaking
from tests.support.drivers import script
from tests.support.leaks import nothing_left

JOB = """
    cluster = start_cluster(event_log={events!r}, **{settings!r})
    try:
        ray.init()
        {work}
    except (ClusterClosedError, ray.exceptions.LocalRayletDiedError) as error:
        print("\\nRAISED", type(error).__name__, repr(str(error)))
        cluster.close()
        print("\\nSTATUS", repr(cluster.status().failure))
        for node in cluster.status().ended_nodes:
            print("ENDED", node.node_id, node.cause, repr(node.detail + node.log_tail))
        raise
"""
WAIT_FOR_EVER = "ray.get(ray.remote(max_retries=-1)(lambda: time.sleep(600)).remote())"
FROM_NO_WORKER = {"min_workers": 0, "max_workers": 1}


def assert_fails_with(cause, folder, work, **settings):
    """Runs `work` in a user's script, and returns the lines that it printed."""
    log, event_log = folder / "log", folder / "events"
    text = JOB.format(events=str(event_log), settings=settings, work=work)
    with nothing_left(within=20), script(text, log) as owner:
        code = owner.wait(200)
    lines = log.read_text().splitlines()
    assert code == 1, lines
    told = [line for line in lines if line.startswith(("RAISED", "STATUS"))]
    if told and told[0].startswith("RAISED LocalRayletDiedError"):  # Ray's, which names no cause
        (told[0],) = [line for line in lines if " is closing. " in line]
    assert [cause in line for line in told] == [True, True], lines
    last = json.loads(event_log.read_text().splitlines()[-1])
    assert (last["kind"], cause in last["message"]) == ("cluster_failed", True)
    return lines


@pytest.mark.parametrize(
    "fault", [("dashboard/agent.py", "ray._private.metrics_agent"), ("agent/main.py", "ray")]
)
def test_a_head_whose_agent_cannot_import_fails_the_start(tmp_path, fault):
    text = f"start_cluster(env={breaking(tmp_path, ('head', *fault))!r}, **{FROM_NO_WORKER})"
    with nothing_left(within=20), script(text, tmp_path / "log") as owner:
        assert owner.wait(200) == 1
    told = f"StartupError: The Ray head did not start.*agent died.*{CAUSE}"
    assert re.search(told, (tmp_path / "log").read_text())


@pytest.mark.slow
def test_an_autoscaler_that_cannot_import_fails_a_job_that_needs_a_worker(tmp_path):
    env = breaking(tmp_path, ("head", "/monitor.py", "ray.autoscaler.node_provider"))
    assert_fails_with(CAUSE, tmp_path, WAIT_FOR_EVER, env=env, dashboard=False, **FROM_NO_WORKER)


@pytest.mark.slow
def test_workers_that_cannot_import_fail_the_job_whichever_of_their_processes_it_is(tmp_path):
    # One worker group for each process, with the module that it cannot import.
    faults = {
        "dashboard_agent": ("dashboard/agent.py", "ray._private.metrics_agent"),
        "runtime_env_agent": ("agent/main.py", "ray"),
        "python_worker": ("default_worker.py", "ray"),
        "ray_start": ("boot", "ray"),
    }
    env = breaking(tmp_path, *((group, *fault) for group, fault in faults.items()))
    groups = {group: FROM_NO_WORKER | {"resources": {group: 1}} for group in faults}
    work = f"""task = ray.remote(max_retries=-1)(lambda: time.sleep(600))
        ray.get([task.options(resources={{it: 1}}).remote() for it in {list(groups)}])"""
    lines = assert_fails_with(CAUSE, tmp_path, work, env=env, groups=groups, dashboard=False)
    for group in faults:
        failed = [it for it in lines if re.match(rf"ENDED {group}-\d+ launch failed", it)]
        assert failed and all(CAUSE in it for it in failed), (group, lines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        pytest.param("gcs_server", "Its GCS was killed by signal 9", id="GCS"),
        pytest.param("raylet/raylet", "Its raylet was killed by signal 9", id="raylet"),
        pytest.param("ray::DashboardAgent", "Its dashboard agent died", id="dashboard agent"),
        pytest.param("ray::RuntimeEnvAgent", "Its runtime env agent died", id="runtime env agent"),
        pytest.param("/code boot", "Its proxy was killed by signal 9", id="proxy"),
        pytest.param("/code supervisor", "Its supervisor was killed by signal 9", id="supervisor"),
        pytest.param(None, "Spark died", id="Spark's JVM"),
    ],
)
def test_killing_a_process_of_the_head_or_spark_fails_the_job(tmp_path, victim, cause):
    work = f"""def kill(part={victim!r}):
            found = processes_of("head", part) if part else [spark.sparkContext._gateway.proc]
            found[0].kill()
        assert cluster.dashboard_link and ray.get(ray.remote(lambda: 1).remote())
        wait_until(lambda: processes_of("head", "ray::DashboardAgent"), "the agent")
        threading.Timer(1, kill).start()
        {WAIT_FOR_EVER}"""
    assert_fails_with(cause, tmp_path, work, min_workers=1, max_workers=1)


@pytest.mark.slow
def test_closing_under_a_long_queue_returns_and_the_waiting_threads_get_an_exception(tmp_path):
    text = """
        import asyncio
        cluster = start_cluster(max_workers=1, dashboard=False)
        ray.init()
        nap = ray.remote(lambda: time.sleep(0.01))
        queued = [nap.remote() for _ in range(20_000)]  # 200 s of work

        async def wait_in_asyncio():
            await queued[-1]

        def submit_for_ever():
            while True:
                nap.remote(), time.sleep(0.01)

        def run(call):
            try:
                call()
            except ClusterClosedError as error:
                os.write(1, f"REFUSED {error}\\n".encode())

        calls = [
            lambda: ray.get(queued),
            lambda: ray.wait(queued[-9:], num_returns=9),
            lambda: asyncio.run(wait_in_asyncio()),
            submit_for_ever,
        ]
        threads = [threading.Thread(target=run, args=(it,)) for it in calls]
        for thread in threads:
            thread.start()
        time.sleep(2)
        cluster.close()
        for thread in threads:
            thread.join()
        print("CLOSED", ray.is_initialized())
    """
    with nothing_left(within=20), script(text, tmp_path / "log") as owner:
        code = owner.wait(250)
    said = (tmp_path / "log").read_text()
    assert (code, said.count("is not running. It was closed."), "CLOSED False" in said) == (
        0,
        4,
        True,
    ), said
