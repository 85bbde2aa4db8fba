"""A preforked process must run a command as a new process would."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from ray_on_spark.node import prefork_client
from tests.support.processes import alive
from tests.support.waiting import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux preforks")

REPORT = """
import os, sys, tempfile
import added, in_both
print(__name__, in_both.__file__)
print(__name__, sys.argv[1:], os.environ.get("GONE"), ascii(os.environ["NEW"]))
print(tempfile.gettempdir())
print("to stderr", file=sys.stderr)
raise LookupError("the end")
"""
PARENT = """
import os, subprocess, sys, tempfile
from ray_on_spark.node.prefork import Preforked

way, *command = sys.argv[1:]
os.environ["GONE"] = tempfile.gettempdir()
copy = Preforked(lambda wait_for_command: wait_for_command())
if way == "killed":
    os.kill(copy.pid, 9)
    copy.wait()
env = {"NEW": "\\udcff é", "TMPDIR": os.getcwd(), "PYTHONPATH": os.environ["PYTHONPATH"]}
env["PYTHONPATH"] += ":" + os.path.abspath("more")
start = subprocess.Popen if way == "usual" else copy.start
with open("out", "w") as out:
    started = start(command, env=env, stdout=out, stderr=subprocess.DEVNULL)
print(started is copy, started.wait(), open("out").read())
"""
LISTENER = """
import pathlib
from ray_on_spark.node.prefork import prefork_listener
print(prefork_listener(pathlib.Path("socket"), lambda wait_for_command: wait_for_command()))
"""
AGENT = [sys.executable, "-u", "-c", "import os; print(os.getpid()); input()"]


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "-u", "report.py", "a b"],
        [sys.executable, "-m", "report", "a b"],
        [sys.executable, "-c", REPORT, "a b"],
        ["/bin/sh", "-c", "echo __main__; grep SigIgn /proc/self/status; exit 1"],
    ],
    ids=["script", "module", "code", "program"],
)
def test_a_command_gives_the_same_result_in_a_copy_and_if_the_copy_is_gone(tmp_path, command):
    (tmp_path / "report.py").write_text(REPORT)
    for module in ("first/in_both.py", "more/in_both.py", "more/added.py"):
        (tmp_path / module).parent.mkdir(exist_ok=True)
        (tmp_path / module).touch()
    env = os.environ | {"PYTHONPATH": str(tmp_path / "first")}

    def run(way):
        parent = [sys.executable, "-c", PARENT, way, *command]
        return subprocess.check_output(parent, cwd=tmp_path, env=env, text=True).split(" ", 1)

    _, usual = run("usual")
    assert usual.startswith("1 __main__")
    assert (run("preforked"), run("killed")) == (["True", usual], ["False", usual])


def client_in(folder, agent=AGENT):
    command = [sys.executable, "-S", prefork_client.__file__, "socket", *agent]
    return subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@pytest.mark.parametrize("victim", ["client", "agent"])
def test_a_client_and_its_agent_end_together(tmp_path, victim):
    parent = [sys.executable, "-c", LISTENER]
    with subprocess.Popen(parent, cwd=tmp_path, stdout=subprocess.PIPE) as listener:
        agent = psutil.Process(int(listener.stdout.readline()))
    assert (tmp_path / "socket").stat().st_mode & 0o077 == 0
    with client_in(tmp_path) as client:
        assert int(client.stdout.readline()) == agent.pid
        os.kill(client.pid if victim == "client" else agent.pid, signal.SIGKILL)
        client.wait(30)
        wait_until(lambda: not alive([agent], lambda _: True), "the agent to end")
    assert not (tmp_path / "socket").exists()


def test_an_agent_that_fails_has_written_its_error_when_its_client_ends(tmp_path):
    parent = [sys.executable, "-c", LISTENER]
    subprocess.run(parent, cwd=tmp_path, stdout=subprocess.DEVNULL, check=True)
    slow_to_print = "import sys, time; sys.excepthook = lambda *it: (time.sleep(0.2), print(it[1]))"
    with client_in(tmp_path, [*AGENT[:-1], f"{slow_to_print}; 1 / 0"]) as client:
        assert client.communicate()[0] == b"division by zero\n"


def test_a_client_that_finds_no_copy_runs_the_command_itself(tmp_path):
    with client_in(tmp_path) as client:
        assert int(client.communicate(b"\n")[0]) == client.pid
