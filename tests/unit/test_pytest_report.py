from ray_on_spark.pytest_plugin import _problem_lines

LOG = """\
s, cut off at its start
--- raylet.err
terminate called without an active exception
--- raylet.out
[2026-01-01 10:00:00,001 I 7 7] (raylet) node_manager.cc:1: State:
[state-dump] 	NodeManager.deadline_timer - 1 total
[2026-01-01 10:00:00,002 E 7 7] (raylet) node_manager.cc:2: A worker was killed
for memory.
--- dashboard_agent.log
2026-01-01 10:00:00,002	ERROR event_agent.py:2 -- Get dashboard http address failed.
Traceback (most recent call last):
ValueError: Dashboard http address not found
--- launch.log
2026-01-01 10:00:00,003	WARNING util.py:3 -- Dropping the empty legacy field head_node.
2026-01-01 10:00:00,004	WARNING services.py:4 -- The store is slow.
2026-01-01 10:00:00,005	SUCC scripts.py:5 -- Ray runtime started.
Traceback (most recent call last):
OSError: No space left
"""


def test_a_report_has_a_logs_troubles_and_none_of_its_chatter():
    assert [it.rpartition(" ")[2] for it in _problem_lines(LOG)] == [
        "exception",
        "killed",
        "memory.",
        "slow.",
        "last):",
        "left",
    ]
