"""Breaks Ray's processes as they start, as a bad upgrade would."""

CAUSE = "RuntimeError: broken by the upgrade"
_CUSTOMIZE = """
import os, sys

class Broken:
    def find_spec(self, name, path=None, target=None):
        for group, program, module in {faults!r}:
            here = group == os.environ.get("RAY_NODE_TYPE_NAME")
            if here and name == module and program in " ".join(sys.orig_argv[:6] + sys.argv[:1]):
                raise RuntimeError("broken by the upgrade")

sys.meta_path.insert(0, Broken())
"""


def breaking(folder, *faults):
    """The `env` for faults, each a group, a program there, and the module that it cannot import."""
    (folder / "sitecustomize.py").write_text(_CUSTOMIZE.format(faults=faults))
    return {"PYTHONPATH": str(folder)}
