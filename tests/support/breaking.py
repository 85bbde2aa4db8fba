"""Breaks or changes Ray, as an upgrade would."""

import importlib.util
import os
import shutil

CAUSE = "RuntimeError: broken by the upgrade"
_CUSTOMIZE = """
import builtins, os, sys

# Every import statement fails, since a preforked service has some modules already.
def broken(name, *args, usual=builtins.__import__, **kwargs):
    for program, module in faults:
        here = program in " ".join(sys.orig_argv[:6] + sys.argv[:2])
        if here and f"{{name}}.".startswith(f"{{module}}."):
            raise RuntimeError("broken by the upgrade")
    return usual(name, *args, **kwargs)

if faults := [it[1:] for it in {faults!r} if it[0] == os.environ.get("RAY_NODE_TYPE_NAME")]:
    builtins.__import__ = broken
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
