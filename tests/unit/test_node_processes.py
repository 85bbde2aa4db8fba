import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ray_on_spark.node import processes

# The owner leads a session with a terminal, and forks the supervisor's stand-in.
ON_A_TERMINAL = """
import json, os, sys
from ray_on_spark.node.processes import leave_group_and_terminal

def report():
    try:
        os.close(os.open("/dev/tty", os.O_RDWR))
        terminal = True
    except OSError:
        terminal = False
    print(json.dumps([os.getsid(0), os.getpgrp(), terminal]), flush=True)

os.open(sys.argv[1], os.O_RDWR)
if os.fork() == 0:
    leave_group_and_terminal()
    report()
else:
    os.wait()
    report()
"""


def test_a_supervisor_leaves_its_owners_group_and_terminal_but_not_its_session():
    ends = os.openpty()
    try:
        command = [sys.executable, "-c", ON_A_TERMINAL, os.ttyname(ends[1])]
        printed = subprocess.check_output(command, start_new_session=True, text=True)
    finally:
        for end in ends:
            os.close(end)
    (session, group, terminal), owners = map(json.loads, printed.splitlines())
    assert owners == [session, session, True]
    assert group != session and not terminal


@pytest.mark.parametrize(
    ("given", "known"), [("fd00::1", "[fd00::1]"), ("[fd00::1]", "[fd00::1]"), ("pod", "pod")]
)
def test_an_executors_host_is_named_as_spark_names_it(monkeypatch, given, known):
    words = ["java", "--executor-id", "7", "--hostname", given]
    jvm = SimpleNamespace(pid=5, name=lambda: "java", cmdline=lambda: words)
    monkeypatch.setattr(processes.import_psutil().Process, "parents", lambda process: [jvm])
    assert processes.executor() == (5, (known, "7"))
