"""The rules that every patch of the user's process follows, and the table that lists them."""

import contextlib
import gc
import importlib
import inspect
import logging
import pkgutil
import re
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest

from ray_on_spark.driver import patches
from ray_on_spark.driver.patches import ray_data
from ray_on_spark.driver.patches.patching import when_imported, wrapped
from ray_on_spark.node.ray_compat.features import OptionalFeature
from ray_on_spark.node.ray_compat.interfaces import SourceText


def saying(word):
    return lambda original, *args: f"{word} {original(*args)}"


@pytest.fixture
def owner():
    return SimpleNamespace(call=lambda: "original")


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The name of a module that has not been imported."""
    (tmp_path / "some_library.py").write_text("def call(): return 'original'")
    monkeypatch.syspath_prepend(tmp_path)
    yield "some_library"
    sys.modules.pop("some_library", None)


def patch_call(module):
    yield wrapped(module, "call", saying("ours"))


def test_a_method_that_was_patched_on_one_object_leaves_no_trace():
    class Context:
        def stop(self):
            return "original"

    context = Context()
    with wrapped(context, "stop", saying("ours")):
        assert (context.stop(), Context().stop()) == ("ours original", "original")
    assert vars(context) == {}


def test_a_later_patch_stays_and_ours_then_passes_calls_through(owner):
    with wrapped(owner, "call", saying("ours")):
        ours = owner.call
        owner.call = theirs = lambda: f"theirs {ours()}"
        assert owner.call() == "theirs ours original"
    assert (owner.call, owner.call()) == (theirs, "theirs original")


@pytest.mark.parametrize(("first_to_end", "left"), [(0, "inner"), (1, "outer")])
def test_the_patches_of_two_clusters_may_end_in_either_order(owner, first_to_end, left):
    original = owner.call
    with contextlib.ExitStack() as outer, contextlib.ExitStack() as inner:
        outer.enter_context(wrapped(owner, "call", saying("outer")))
        inner.enter_context(wrapped(owner, "call", saying("inner")))
        (outer, inner)[first_to_end].close()
        assert owner.call() == f"{left} original"
    assert owner.call is original


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_module_is_patched_by_the_time_the_user_has_it(library, is_imported_first):
    finders = list(sys.meta_path)
    if is_imported_first:
        importlib.import_module(library)
    with when_imported(library, OptionalFeature("a benefit"), patch_call):
        assert (library in sys.modules) == is_imported_first
        assert importlib.import_module(library).call() == "ours original"
    assert (sys.modules[library].call(), sys.meta_path) == ("original", finders)


def test_a_patch_that_fails_halfway_is_undone_and_costs_a_warning(library, caplog):
    def halfway(module):
        yield from patch_call(module)
        yield wrapped(module, "gone", saying("ours"))

    with when_imported(library, OptionalFeature("a benefit"), halfway):
        assert importlib.import_module(library).call() == "original"
    (warning,) = caplog.messages
    assert "works without: a benefit" in warning and "gone" in warning


def test_nothing_is_patched_on_a_ray_that_lacks_an_interface(library):
    with when_imported(
        library, OptionalFeature("a benefit", SourceText("gone.py", ())), patch_call
    ):
        assert importlib.import_module(library).call() == "original"


def test_the_operator_that_holds_a_datasets_blocks_can_be_freed():
    from ray.data._internal.logical.operators.input_data_operator import InputData

    if not hasattr(InputData, "aggregate_output_metadata"):
        pytest.skip("this Ray has no such cache")
    with ray_data.free_dropped_blocks():
        operator = InputData(input_data=[])
        operator.aggregate_output_metadata()
        reference = weakref.ref(operator)
        del operator
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize(
    ("address", "can_get_cpus", "is_kept"),
    [("ours", True, False), ("ours", False, True), ("another", True, True)],
)
def test_the_warning_of_a_hang_stays_where_it_may_be_true(
    monkeypatch, address, can_get_cpus, is_kept
):
    monkeypatch.setattr(ray_data, "is_driver_of", lambda address: address == "ours")
    hang = "Warning: The Ray cluster currently does not have any available CPUs."

    def passes(message):
        record = logging.makeLogRecord({"msg": message})
        return bool(logging.getLogger("ray.data.dataset").filter(record))

    with ray_data.filter_false_hang_warning(address, lambda: can_get_cpus):
        assert (passes(hang), passes("Another warning")) == (is_kept, True)
    assert passes(hang)


def test_the_table_in_the_docs_lists_every_patch_and_no_other():
    page = (Path(__file__).parents[2] / "docs/patches.md").read_text()
    table = page.partition("## The patches")[2].partition("\n## ")[0]
    found = set()
    for name in {it.name for it in pkgutil.iter_modules(patches.__path__)} - {"patching"}:
        module = importlib.import_module(f"{patches.__name__}.{name}")
        found |= {
            f"{name}.{function}"
            for function, it in inspect.getmembers(module, inspect.isfunction)
            if it.__module__ == module.__name__ and not function.startswith("_")
        }
    listed = set(re.findall(r"(?m)^\| `(\w+\.\w+)` \|", table))
    assert listed == found - {"closed_cluster.stop_refusing"}
