"""Ray's command line, without a process of its own.

Imports Ray's command line without the subcommands that take longest to import.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from typing import Any

from .fast_start import (
    with_agent_port,
    with_gcs_wait,
    with_late_client_server,
    with_late_dashboard,
    with_own_log_monitor,
)
from .features import OptionalFeature, require
from .files import with_own_spill_folder
from .http_servers import start_services_guarded
from .installation import UnsupportedRay
from .interfaces import Name, SourceText
from .patching import replaced
from .started_node import NODE, StartedNode, keep_early_errors, recording_node_class
from .worker_scripts import with_serve_guard, with_shedding_workers, with_train_lookup

# The command line does without them if they fail to import.
_UNUSED_SUBCOMMANDS = (
    "ray.util.state.state_cli",
    "ray.dashboard.modules.job.cli",
    "ray.serve.scripts",
)
LEAN_IMPORT = OptionalFeature(
    "a quick import of `ray start`", SourceText("scripts/scripts.py", _UNUSED_SUBCOMMANDS)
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


COMMAND = Name("ray.scripts.scripts:start.make_context")


class StartCommand:
    """`ray start`, run in this process."""

    def __init__(self) -> None:
        preload_command_line()
        require([COMMAND, NODE])
        from ray.scripts.scripts import start

        self._command = start
        named = [
            (spelling.lstrip("-").replace("-", "_"), option)
            for option in start.params
            for spelling in option.opts
        ]
        self.options = {name for name, _ in named}
        self.flags = {name for name, option in named if option.is_flag}

    def problem_with(self, arguments: list[str]) -> str | None:
        import click

        try:
            self._command.make_context("ray start", list(arguments))
        except click.ClickException as error:
            return error.format_message()
        return None

    def require_options(self, names: set[str]) -> None:
        if absent := sorted(it.replace("_", "-") for it in names - self.options):
            raise UnsupportedRay(*(f"`ray start --{it}` is missing" for it in absent))

    def run(
        self, arguments: list[str], temp_dir: str, is_head: bool, has_dashboard: bool
    ) -> StartedNode:
        import ray._private.node

        made: list[Any] = []
        node_class = with_own_spill_folder(recording_node_class(temp_dir, made))
        for shortcut in (
            with_gcs_wait,
            with_agent_port,
            with_late_client_server,
            with_late_dashboard,
            with_shedding_workers,
        ):
            node_class = shortcut(node_class)
        node_class = with_serve_guard(node_class)
        node_class = with_own_log_monitor(node_class, is_head)
        if is_head and not has_dashboard:
            node_class = with_train_lookup(node_class)
        keep_early_errors()
        start_services_guarded()
        # JSON is the one form of --labels that every supported release reads.
        warnings.filterwarnings("ignore", "passing node labels", DeprecationWarning)
        with replaced(ray._private.node, "Node", node_class):
            self._command.main(arguments, "ray start", standalone_mode=False)
        if not made:
            raise UnsupportedRay("`ray start` no longer makes a ray._private.node.Node")
        return StartedNode(made[0], is_head)
