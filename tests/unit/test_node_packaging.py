"""The node package, as an executor without ray-on-spark receives it."""

import io
import json
import subprocess
import sys
import zipfile
import zlib

import pytest
from pyspark import cloudpickle

from ray_on_spark.node import packaging

# It cannot import ray_on_spark. It calls each pickled task with the same last argument.
EXECUTOR = """
import json, os, pathlib, pickle, sys, traceback
sys.modules["ray_on_spark"] = None
if sys.argv[1] == "without memfd":
    vars(os).pop("memfd_create", None)
path, results = list(sys.path), []
for task in pickle.load(sys.stdin.buffer):
    try:
        results.append(pickle.loads(task)(pathlib.Path(sys.argv[2])))
    except Exception:
        results.append(traceback.format_exc())
assert sys.path == path and not os.listdir(os.environ["TMPDIR"])
print(json.dumps(results))
"""


@pytest.fixture(params=["as it is", "without memfd"])
def on_executor(request, tmp_path):
    def run(*tasks):
        (temp := tmp_path / "temp").mkdir()
        command = [sys.executable, "-I", "-c", EXECUTOR, request.param, tmp_path / "code"]
        pickled = cloudpickle.dumps([cloudpickle.dumps(it) for it in tasks])
        return json.loads(subprocess.check_output(command, input=pickled, env={"TMPDIR": temp}))

    return run


def test_the_archive_has_the_node_package_and_no_other():
    names = zipfile.ZipFile(io.BytesIO(packaging.archive())).namelist()
    folders = {it.rpartition("/")[0].removeprefix("ray_on_spark_node") for it in names}
    assert folders == {"", "/head", "/ray_compat"}


def test_an_executor_unpacks_the_drivers_source_for_its_owner_alone(on_executor, tmp_path):
    assert on_executor(packaging.portable("packaging", "write_code")) == ["None"]
    code = tmp_path / "code"
    assert code.stat().st_mode & 0o777 == 0o700
    sent = zipfile.ZipFile(io.BytesIO(packaging.archive()))
    unpacked = {str(it.relative_to(code)): it.read_bytes() for it in code.rglob("*.py")}
    assert unpacked == {name: sent.read(name) for name in sent.namelist()}


def test_a_traceback_from_an_executor_shows_source_lines(on_executor):
    (result,) = on_executor(packaging.portable("spec", "join_address", None))
    assert "ray_on_spark_node/spec.py" in result and 'if ":" in host' in result


def test_a_reused_python_worker_runs_each_releases_own_code(on_executor, monkeypatch):
    ours = packaging.portable("spec", "join_address", "host")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as other:
        other.writestr("ray_on_spark_node/spec.py", "def join_address(*_): return 'other'")
    compressed = zlib.compress(buffer.getvalue())
    monkeypatch.setattr(packaging, "_compressed_archive", lambda: compressed)
    results = on_executor(ours, packaging.portable("spec", "join_address", "host"), ours)
    assert [it.partition(":")[0] for it in results] == ["host", "other", "host"]
