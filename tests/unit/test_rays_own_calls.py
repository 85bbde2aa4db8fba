"""When Ray's `from_spark` and `to_spark` are ours, and what they pass on."""

import contextlib
import inspect
import subprocess
import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest
import ray.data

import ray_on_spark
from ray_on_spark.driver import ray_data_calls
from ray_on_spark.driver.patches import ray_data
from ray_on_spark.errors import ConfigError
from ray_on_spark.node.ray_compat.import_hook import after_import

SESSION = SimpleNamespace(createDataFrame=None, sparkContext=object())


def answered():
    return ray_data.answer_spark_calls(ray_data_calls.from_spark, ray_data_calls.to_spark)


@pytest.fixture(autouse=True)
def transfers(monkeypatch):
    cluster = SimpleNamespace(name="ours", spark=SESSION)
    monkeypatch.setattr(ray_data_calls, "active_runtime", lambda: cluster)
    monkeypatch.setattr(ray_on_spark, "to_ray", lambda df, **options: (df, options))
    monkeypatch.setattr(ray_on_spark, "to_spark", lambda dataset: f"frame of {dataset}")


def assert_rays_own():
    for call in (
        lambda: ray.data.from_spark("df"),
        lambda: ray.data.Dataset.to_spark("ds", SESSION),
    ):
        with pytest.raises(ModuleNotFoundError, match="raydp"):
            call()


def test_both_are_ours_for_a_while_and_keep_their_signatures():
    signature, finders = inspect.signature(ray.data.from_spark), list(sys.meta_path)
    with answered():
        assert ray.data.from_spark(df="df") == ("df", {})
        assert ray.data.Dataset.to_spark("ds", spark=SESSION) == "frame of ds"
        assert inspect.signature(ray.data.from_spark) == signature
        assert "raydp" not in sys.modules
    assert_rays_own()
    assert sys.meta_path == finders


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ({"parallelism": 3}, {"blocks": 3}),
        ({"override_num_blocks": 4}, {"blocks": 4}),
        ({"parallelism": 3, "override_num_blocks": 4}, {"blocks": 4}),
        ({"parallelism": -1}, {}),
        ({"override_num_blocks": 0}, {"blocks": 0}),  # for to_ray to refuse
    ],
)
def test_either_name_for_the_number_of_blocks(given, passed):
    with answered():
        assert ray.data.from_spark("df", **given) == ("df", passed)


@pytest.mark.parametrize("chunks", [False, True])
def test_the_keyword_that_databricks_adds_is_accepted(chunks):
    with answered():
        got = ray.data.from_spark("df", use_spark_chunk_api=chunks, override_num_blocks=2)
    assert got == ("df", {"blocks": 2})


def test_what_is_not_a_session_of_the_clusters_application_is_refused():
    foreign = SimpleNamespace(createDataFrame=None, sparkContext=object())
    with answered():
        with pytest.raises(ConfigError, match="shares no SparkContext with Ray cluster ours"):
            ray.data.Dataset.to_spark("ds", foreign)
        with pytest.raises(TypeError, match="takes a SparkSession"):
            ray.data.Dataset.to_spark("ds", None)


@pytest.mark.parametrize("first", [0, 1])
def test_it_lasts_until_both_of_two_clusters_have_ended(first):
    with contextlib.ExitStack() as outer, contextlib.ExitStack() as inner:
        outer.enter_context(answered())
        inner.enter_context(answered())
        (outer, inner)[first].close()
        assert ray.data.from_spark("df") == ("df", {})
    assert_rays_own()


def test_raydp_keeps_rays_functions_but_a_mere_folder_does_not(tmp_path, monkeypatch):
    (tmp_path / "raydp").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    with answered():
        assert ray.data.from_spark("df") == ("df", {})
    (tmp_path / "raydp/__init__.py").write_text("raise RuntimeError('RayDP was asked')")
    with answered(), pytest.raises(RuntimeError, match="RayDP was asked"):
        ray.data.from_spark("df")


def test_ray_data_may_be_imported_after_the_start():
    code = """
        import sys
        import ray_on_spark.api
        from ray_on_spark.driver import patches, ray_data_calls

        def answered():
            return patches.ray_data.answer_spark_calls(ray_data_calls.from_spark, None)

        ray_on_spark.to_ray = lambda df: "ours"
        with answered(), answered(), patches.warning_of_missing_features():
            assert "ray" not in sys.modules
            import ray
            assert not {"ray.data", "ray_on_spark.data"} & set(sys.modules)
            from ray.data import from_spark
            assert ray.data.from_spark("df") == from_spark("df") == "ours"
        assert type(ray.data.__spec__.loader) is type(ray.data.__loader__) is type(ray.__loader__)
        with answered():
            assert from_spark("df") == "ours"  # the name still works for the next cluster
        print("checked")
        ray.data.from_spark("df")
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.stdout == "checked\n", ran.stderr
    assert ran.stderr.endswith("No module named 'raydp'\n"), ran.stderr


def test_an_import_that_has_passed_the_hook_is_waited_for(tmp_path, monkeypatch):
    (tmp_path / "slow_to_find.py").write_text("is_whole = True")
    monkeypatch.syspath_prepend(tmp_path)
    searching, hooked, seen = threading.Event(), threading.Event(), []

    def find_spec(name, *_):
        if name == "slow_to_find":
            searching.set()
            hooked.wait(0.5)

    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    importer = threading.Thread(target=__import__, args=["slow_to_find"])
    importer.start()
    searching.wait()
    with after_import("slow_to_find", lambda module: seen.append(module.is_whole)):
        hooked.set()
        importer.join()
    del sys.modules["slow_to_find"]
    assert seen == [True]
