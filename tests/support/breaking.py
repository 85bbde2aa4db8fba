"""Breaks one of Ray's processes as it starts, as a bad upgrade would."""

_CUSTOMIZE = """
import os, sys
if {program!r} in " ".join(sys.orig_argv) and os.environ.get("RAY_NODE_TYPE_NAME") == {group!r}:
    class Broken:
        def find_spec(self, name, path=None, target=None):
            if name == {module!r}:
                raise RuntimeError("broken by the upgrade")
    sys.meta_path.insert(0, Broken())
"""
CAUSE = "RuntimeError: broken by the upgrade"


def breaking(folder, program, group, module="ray"):
    """The `env` under which `program`, on nodes of `group`, fails to import `module`."""
    text = _CUSTOMIZE.format(program=program, group=group, module=module)
    (folder / "sitecustomize.py").write_text(text)
    return {"PYTHONPATH": str(folder)}
