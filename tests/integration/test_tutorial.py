"""Runs the code of docs/tutorial.md, so that the page cannot go out of date."""

import re
from pathlib import Path

import pytest

from ray_on_spark import shutdown_ray_cluster
from tests.support.leaks import nothing_left

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"


@pytest.mark.slow
def test_the_tutorial_prints_what_its_comments_say(spark, capsys):
    code = "\n".join(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    promised = re.findall(r"^print\(.*\)  # (.+)", code, re.MULTILINE)
    names = {"__name__": "__main__"}
    with nothing_left(spark):
        try:
            exec(code, names)  # its getOrCreate() finds the fixture's session
        finally:
            shutdown_ray_cluster()
    printed = capsys.readouterr().out.splitlines()
    assert promised
    assert [line for line in printed if line in promised] == promised
    assert {"added", "removed", "lending"} <= {event.kind for event in names["cluster"].events()}
