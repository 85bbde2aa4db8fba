"""Breaks or changes Ray, as an upgrade would."""

import importlib.util
import os
import shutil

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


def changed_ray(folder, *edits):
    """The `env` for a copy of the installed Ray, as another release might have it.

    Each edit is a file, a text in it, and what to put in its place. The other files are links.
    """
    installed = importlib.util.find_spec("ray").submodule_search_locations[0]
    shutil.copytree(installed, folder / "ray", copy_function=os.symlink)
    for name, old, new in edits:
        file = folder / "ray" / name
        text = file.read_text()
        assert old in text, f"ray/{name} no longer has {old!r}"
        file.unlink()  # or the installed file would be written to
        file.write_text(text.replace(old, new))
    return {"PYTHONPATH": str(folder)}
