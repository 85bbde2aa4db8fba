"""Imports Ray's command line without the subcommands that take longest to import."""

from __future__ import annotations

import importlib
import sys

from .features import Extra
from .interfaces import Wording

# The command line does without them if they fail to import.
_UNUSED_SUBCOMMANDS = (
    "ray.util.state.state_cli",
    "ray.dashboard.modules.job.cli",
    "ray.serve.scripts",
)
LEAN_IMPORT = Extra(
    "a quick import of `ray start`", Wording("scripts/scripts.py", _UNUSED_SUBCOMMANDS)
)


def preload_command_line() -> None:
    """If this fails, an ordinary import follows."""
    sys.modules.update(dict.fromkeys(_UNUSED_SUBCOMMANDS))  # type: ignore[arg-type]
    try:
        with LEAN_IMPORT.attempt():
            importlib.import_module("ray.scripts.scripts")
    finally:
        for name in _UNUSED_SUBCOMMANDS:
            del sys.modules[name]
