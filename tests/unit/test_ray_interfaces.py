"""The installed Ray has every private interface that we list, so no shortcut is silently off."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import ray_on_spark
from ray_on_spark.data.ray_compat import EXTRAS, NEEDED
from ray_on_spark.driver import patches
from ray_on_spark.node.ray_compat import catalog, installation
from ray_on_spark.node.ray_compat.features import warning_about
from ray_on_spark.node.ray_compat.interfaces import Attribute, Name, SourceText, faults

NODE = "ray._private.node:Node"
REPLY = "ray.core.generated.autoscaler_pb2:GetClusterResourceStateReply"


@pytest.mark.parametrize("autoscaler", ["v1", "v2"])
def test_the_installed_ray_has_what_a_node_uses(autoscaler):
    assert faults(catalog.needed(autoscaler)) == []
    assert warning_about(catalog.optional(autoscaler)) is None


def test_the_installed_ray_has_what_the_driver_uses():
    assert faults(NEEDED) == []
    assert warning_about((*patches.OPTIONAL_FEATURES, *EXTRAS)) is None


@pytest.mark.parametrize(
    ("interface", "fault"),
    [
        (Name("ray._private.gone:Node"), "ray._private.gone.Node is missing"),
        (Name(f"{NODE}.gone"), "Node.gone is missing"),
        (Name(f"{REPLY}.cluster_resource_state.gone"), "cluster_resource_state.gone is missing"),
        (Name(f"{NODE}.start_raylet", call=(1,)), "start_raylet has another signature"),
        (Name(f"{NODE}.start_raylet", parameters=("gone",)), "start_raylet has another signature"),
        (Attribute(NODE, ("_gone",)), "Node._gone is missing"),
        (SourceText("gone.py", ()), "ray/gone.py is missing"),
        (SourceText("__init__.py", ("--gone",)), "--gone is missing from ray/__init__.py"),
    ],
)
def test_each_way_to_name_an_interface_notices_a_change(interface, fault):
    (found,) = faults([interface])
    assert found.endswith(fault)


def test_an_interface_counts_only_from_the_release_that_brought_it():
    major, minor = installation.release()
    assert faults([Name(f"{NODE}.new", since=(major, minor + 1))]) == []
    assert faults([Name(f"{NODE}.new", since=(major, minor))]) != []


def test_no_private_module_is_named_in_a_string_elsewhere():
    """Ruff sees imports, but not a look-up in `sys.modules`."""
    private = re.compile(r"""["']ray\.(\w+\.)*(_|core\b|internal_kv)""")
    files = Path(ray_on_spark.__file__).parent.rglob("*.py")
    outside = [it for it in files if not {"ray_compat", "patches"} & {*it.parts, it.stem}]
    assert [it.name for it in outside if private.search(it.read_text())] == []


def test_the_package_imports_no_ray():
    code = (
        "import sys, ray_on_spark.api, ray_on_spark.node.ray_compat.catalog;"
        "sys.exit('ray' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
