"""The progress line, as a user sees it on a real pseudo-terminal."""

import contextlib
import re

from ray_on_spark.console.progress import Progress
from tests.support.terminals import on_terminal
from tests.support.waiting import wait_until

# It runs each line that is typed, while the progress line is up.
SCRIPT = """
import logging, os, signal, sys
from ray_on_spark.console.progress import Progress
signal.signal(signal.SIGINT, signal.default_int_handler)
logging.basicConfig(format="%(message)s")
print("before", file=sys.stderr)
try:
    with Progress() as progress:
        progress.update("Starting a cluster: 0 of 2 workers")
        while line := sys.stdin.readline().strip():
            exec(line)
except KeyboardInterrupt:
    print("interrupted", file=sys.stderr)
"""


@contextlib.contextmanager
def starting(**options):
    with on_terminal(SCRIPT, **options) as terminal:
        terminal.wait_for("0 of 2")
        yield terminal


def last_screen(terminal, key="\n"):
    terminal.type(key)
    return terminal.finish()


def is_cursor_hidden(terminal):
    return re.findall(r"\x1b\[\?25([hl])", terminal.output())[-1:] == ["l"]


def test_it_is_redrawn_in_place_and_gone_at_the_end():
    with starting() as terminal:
        terminal.type("progress.update('Nearly up')\n")
        terminal.wait_for(r"^. Nearly up$")
        assert len(terminal.screen()) == 2
        assert last_screen(terminal) == ["before"]
        assert not is_cursor_hidden(terminal)


def test_ctrl_c_takes_it_away():
    with starting() as terminal:
        assert last_screen(terminal, "\x03") == ["before", "interrupted"]
        assert not is_cursor_hidden(terminal)


def test_a_killed_process_leaves_the_cursor_visible():
    with starting() as terminal:
        terminal.process.terminate()
        terminal.finish()
        assert not is_cursor_hidden(terminal)


def test_on_a_narrow_terminal_it_keeps_to_one_row_and_to_its_counts():
    with starting(columns=24) as terminal:
        assert terminal.screen()[1].endswith("0 of 2 workers")
        terminal.type("progress.update('\\u96c6' * 20 + '\\n: 1 of 2')\n")
        terminal.wait_for("1 of 2$")
        assert len(terminal.screen()) == 2
        assert last_screen(terminal) == ["before"]


def test_other_output_gets_whole_lines_of_its_own():
    line = r"^. Starting a cluster: 0 of 2 workers$"
    with starting() as terminal:
        for statement, shown in [
            ("logging.warning('logged')", "^logged$"),
            ("print('[red]one', 'two', sep='\\n')", "^two$"),
            ("os.write(2, b'from the JVM\\n')", "^from the JVM$"),
        ]:
            terminal.type(statement + "\n")
            terminal.wait_for(shown)
            wait_until(lambda: re.search(line, terminal.screen()[-1]), "the line to come back")
        others = [it for it in last_screen(terminal) if not re.search(line, it)]
        assert others == ["before", "logged", "[red]one", "two", "from the JVM"]


def test_the_streams_are_left_alone_and_markup_is_only_text():
    with starting() as terminal:
        terminal.type("assert (sys.stdout, sys.stderr) == (sys.__stdout__, sys.__stderr__)\n")
        terminal.type("assert 'write' not in {**vars(sys.stdout), **vars(sys.stderr)}\n")
        terminal.type("progress.update('[/red] :smile: [b]x')\n")
        terminal.wait_for(re.escape(" [/red] :smile: [b]x"))
        assert last_screen(terminal) == ["before"]


def test_redirected_output_stays_redirected(tmp_path):
    with open(tmp_path / "out", "w") as file, starting(stdout=file) as terminal:
        terminal.type("print('a result')\n")
        assert last_screen(terminal) == ["before"]
    assert (tmp_path / "out").read_text() == "a result\n"


def test_two_at_once_share_the_row():
    with starting() as terminal:
        terminal.type("other = Progress().__enter__(); other.update('Moving data')\n")
        terminal.wait_for("^. Moving data$")
        terminal.type("other.__exit__(); other.update('Too late')\n")
        terminal.wait_for("0 of 2")
        assert last_screen(terminal) == ["before"]


def test_a_terminal_that_cannot_redraw_gets_plain_lines():
    with starting(TERM="dumb") as terminal:
        assert last_screen(terminal) == ["before", "Starting a cluster: 0 of 2 workers"]
        assert "\x1b" not in terminal.output()


def test_without_a_terminal_there_are_plain_lines_and_few(capsys, monkeypatch):
    now = 0.0
    monkeypatch.setattr("ray_on_spark.console.progress.time.monotonic", lambda: now)
    with Progress() as progress:
        for now, text in [(0, "none"), (1, "one"), (2, "two"), (9, "two")]:  # noqa: B007
            progress.update(text)
    progress.say("up")
    assert capsys.readouterr() == ("", "none\ntwo\nup\n")
