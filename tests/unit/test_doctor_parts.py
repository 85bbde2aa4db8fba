"""The doctor's parts that need neither Spark nor Ray."""

import json
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
import time

import pytest

from ray_on_spark import DoctorReport
from ray_on_spark.diagnostics import on_hosts
from ray_on_spark.diagnostics.checks import (
    Versions,
    check_fallbacks,
    check_map_in_ray,
    check_round_trip,
    collected_warnings,
)
from ray_on_spark.diagnostics.redaction import HIDDEN, Redactor
from ray_on_spark.diagnostics.report import Finding
from ray_on_spark.diagnostics.steps import OutOfTime, Steps, in_new_thread, in_this_thread


def fine():
    return Finding("ok", "Fine.")


def test_a_failure_skips_only_what_depends_on_it():
    steps, never = Steps(lambda name: None), threading.Event()
    steps.run("first", lambda: Finding("warning", "Slow."))
    steps.run("broken", lambda: 1 / 0, ["first"])
    steps.run("child", fine, ["broken"])
    steps.run("grandchild", fine, ["first", "child"])
    steps.run("stuck", lambda: in_new_thread(never.wait, 0.01), ["first"])
    steps.run("last", fine, ["first"])
    never.set()
    report = DoctorReport(steps.checks(str), ("an <event>",))

    outcomes = [it.outcome for it in report.checks]
    assert outcomes == ["warning", "failed", "skipped", "skipped", "failed", "ok"]
    assert report.checks[1].detail == "ZeroDivisionError: division by zero"
    assert report.checks[3].detail == "It depends on: broken."
    assert "raise startup_timeout" in report.checks[4].fix
    assert not report.ok
    assert str(report).endswith("Failed: broken, stuck. 1 ok, 1 warning, 2 skipped.")
    assert "an &lt;event&gt;" in report._repr_html_()


def test_a_call_in_the_main_thread_is_interrupted_and_cleans_up():
    handler, cleaned = signal.getsignal(signal.SIGUSR2), []

    def hang():
        try:
            time.sleep(600)
        finally:
            cleaned.append(True)

    with pytest.raises(OutOfTime):
        in_this_thread(hang, 0.2)
    assert cleaned and signal.getsignal(signal.SIGUSR2) is handler
    assert in_new_thread(lambda: in_this_thread(lambda: 7, 600), 600) == 7


def test_secrets_are_hidden_by_value_by_name_and_by_form(monkeypatch, tmp_path):
    (tmp_path / "token").write_text("from-a-file\n")
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setenv("DATABRICKS_CLIENT_SECRET", "of-the-platform")
    redact = Redactor()
    redact.add(['with "quotes"\nand a second line', "1", "true"])
    redact.add_by_name({"spark.hadoop.fs.s3a.access.key": "of-a-bucket", "spark.master": "yarn"})
    redact.add_this_process()
    for secret in (
        "from-a-file",
        "of-the-platform",
        "of-a-bucket",
        "and a second line",
        json.dumps('with "quotes"\nand a second line')[1:-1],
        secrets.token_urlsafe(32) + "0",
        secrets.token_hex(16) + "0",
        "-----BEGIN PRIVATE KEY-----\nabc\n-----END PRIVATE KEY-----",
    ):
        assert redact(f"Error: {secret}.") == f"Error: {HIDDEN}."
    for form in ("http://a:1/?key={}", "sc://a/;token={};", "Bearer {}", "https://{}@host"):
        assert redact(form.format("me:unknown")) == form.format(HIDDEN)
    harmless = "1 worker on yarn; true; /tmp/ros-1/ray/session_2027-01-01_03-20-52_520859_145/logs"
    assert redact(harmless) == harmless


def test_a_secret_is_hidden_before_a_long_line_is_cut():
    steps, redact = Steps(lambda name: None), Redactor()
    redact.add(["a long pass phrase"])
    steps.run("long", lambda: Finding("failed", "." * 4990 + "a long pass phrase"))
    assert "a long" not in steps.checks(redact)[0].detail


def test_warnings_are_collected_also_where_they_are_turned_off(caplog):
    logger = logging.getLogger("ray_on_spark")
    with caplog.at_level(logging.ERROR, "ray_on_spark"):
        with collected_warnings() as warnings:
            for text in ("Spark lacks a call.", "Spark lacks a call.", "Of the plan."):
                logging.getLogger("ray_on_spark.server").warning("%s", text)
        assert (logger.level, logger.handlers) == (logging.ERROR, [])
    assert check_fallbacks(warnings, ["Of the plan."]) == Finding(
        "warning", "- Spark lacks a call."
    )


@pytest.mark.parametrize(
    ("changes", "outcome", "told"),
    [
        ({}, "ok", "Executors on one, two: the same"),
        ({"NumPy": "1.0"}, "warning", "Give the executors NumPy"),
        ({"Ray": None}, "failed", "has no Ray"),
    ],
)
def test_one_executor_that_differs_is_enough(changes, outcome, told):
    versions = Versions()
    other = versions.driver | {"host": "two", "versions": versions.driver["versions"] | changes}
    versions.executors = [versions.driver | {"host": "one"}, other]
    finding = versions.compare()
    assert finding.outcome == outcome and told in finding.detail + finding.fix


@pytest.mark.parametrize("check", [check_round_trip, check_map_in_ray])
def test_without_the_data_extra_a_transfer_is_skipped_with_the_fix(check):
    versions = Versions()
    assert versions.missing_data_library() is None
    versions.driver["versions"]["PyArrow"] = None
    finding = check(None, versions.missing_data_library())
    assert (finding.outcome, finding.detail) == (
        "skipped",
        "PyArrow is not installed on the driver.",
    )
    assert "ray-on-spark[data]" in finding.fix


def test_what_remains_of_a_run_is_found_and_nothing_of_another(monkeypatch, tmp_path):
    monkeypatch.setattr(on_hosts, "_SECONDS_TO_EXIT", 0)
    command = [sys.executable, "-c", "print(flush=True); input()", "a-secret"]
    env, pipe = os.environ | {on_hosts.RUN_VARIABLE: "ours"}, subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe) as process:
        process.stdout.readline()
        ours = json.loads(on_hosts.remains("ours", [str(tmp_path), str(tmp_path / "gone")]))
        assert json.loads(on_hosts.remains("another", []))["left"] == []
        process.communicate(b"\n")
    name = os.path.basename(sys.executable)
    assert ours["left"] == [f"folder {tmp_path}", f"process {process.pid} ({name})"]
