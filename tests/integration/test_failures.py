"""Whatever part breaks, a job that needs it ends with the real cause, and never as a success."""

import json

import pytest

from tests.support.breaking import CAUSE, breaking
from tests.support.drivers import script
from tests.support.leaks import nothing_left

JOB = """
    cluster = start_cluster(min_workers={least}, max_workers=1, env={env}, event_log={events!r})
    try:
        ray.init()
        {work}
    except (ClusterClosedError, ray.exceptions.LocalRayletDiedError) as error:
        print("\\nRAISED", type(error).__name__, repr(str(error)))
        cluster.close()
        print("\\nSTATUS", repr(cluster.status().failure))
        raise
"""
WAIT_FOR_EVER = "ray.get(ray.remote(max_retries=-1)(lambda: time.sleep(600)).remote())"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def extended(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.extended])


def assert_fails_with(cause, folder, work, least=0, env=None):
    log, events = folder / "log", folder / "events"
    text = JOB.format(least=least, env=env, events=str(events), work=work)
    with nothing_left(within=20), script(text, log) as owner:
        code = owner.wait(120)
    lines = log.read_text().splitlines()
    assert code == 1, lines
    told = [line for line in lines if line.startswith(("RAISED", "STATUS"))]
    if told and told[0].startswith("RAISED LocalRayletDiedError"):  # Ray's, which names no cause
        (told[0],) = [line for line in lines if " is closing. " in line]
    assert [cause in line for line in told] == [True, True], lines
    last = json.loads(events.read_text().splitlines()[-1])
    assert (last["kind"], cause in last["message"]) == ("cluster_failed", True)


@pytest.mark.parametrize(
    ("group", "program", "module"),
    [
        ("head", "dashboard/agent.py", "aiohttp_cors"),
        slow("head", "autoscaler.monitor", "ray.autoscaler.node_provider"),
        extended("worker", "dashboard/agent.py", "aiohttp_cors"),
        extended("worker", "agent/main.py", "ray"),
        extended("worker", "default_worker.py", "ray"),
        extended("worker", "boot", "ray"),
    ],
)
def test_a_process_that_cannot_import_fails_the_job(tmp_path, group, program, module):
    env = breaking(tmp_path, (group, program, module))
    assert_fails_with(CAUSE, tmp_path, WAIT_FOR_EVER, env=env)


@pytest.mark.parametrize(
    ("victim", "cause"),
    [
        slow("'gcs_server'", "Its GCS was killed by signal 9"),
        extended("'raylet/raylet'", "Its raylet was killed by signal 9"),
        extended("'ray::DashboardAgent'", "Its dashboard agent died"),
        extended("'ray::RuntimeEnvAgent'", "Its runtime env agent died"),
        extended("'/code boot'", "Its proxy was killed by signal 9"),
        extended("'/code supervisor'", "Its supervisor was killed by signal 9"),
        extended("None", "Spark died"),
    ],
)
def test_a_process_that_is_killed_later_fails_the_job(tmp_path, victim, cause):
    work = f"""def kill(part={victim}):
            found = processes_of("head", part) if part else [spark.sparkContext._gateway.proc]
            found[0].kill()
        assert cluster.dashboard_link and ray.get(ray.remote(lambda: 1).remote())
        wait_until(lambda: processes_of("head", "ray::DashboardAgent"), "the agent")
        threading.Timer(1, kill).start()
        {WAIT_FOR_EVER}"""
    assert_fails_with(cause, tmp_path, work, least=1)


@pytest.mark.slow
@pytest.mark.extended
def test_closing_under_a_long_queue_returns_and_the_waiting_threads_get_an_exception(tmp_path):
    text = """
        import asyncio
        cluster = start_cluster(max_workers=1, dashboard=False)
        ray.init()
        nap = ray.remote(lambda: time.sleep(0.01))
        queued = [nap.remote() for _ in range(200_000)]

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
