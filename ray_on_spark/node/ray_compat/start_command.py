"""Runs `ray start` inside this process, where its steps can be changed and its result read."""

from __future__ import annotations

import importlib
import sys
import warnings
from typing import Any

from ..spec import NodeSpec
from .fast_start import (
    with_agent_port,
    with_gcs_wait,
    with_late_client_server,
    with_late_dashboard,
    with_own_log_monitor,
)
from .features import OptionalFeature, require
from .files import with_own_spill_folder
from .heads_raylet import with_client_sessions_on_head
from .http_servers import start_services_guarded
from .installation import UnsupportedRay
from .interfaces import Name, SourceText
from .patching import replaced
from .preforked_services import PreforkedServices
from .started_node import NODE, StartedNode, keep_early_errors, recording_node_class
from .worker_patches import with_serve_guard, with_store_unmapping, with_train_lookup

# These are slow to import. As of Ray 2.61, its command line carries on if their import fails.
_UNUSED_SUBCOMMANDS = (
    "ray.util.state.state_cli",
    "ray.dashboard.modules.job.cli",
    "ray.serve.scripts",
)
LEAN_IMPORT = OptionalFeature(
    "a quick import of `ray start`", SourceText("scripts/scripts.py", _UNUSED_SUBCOMMANDS)
)
COMMAND = Name("ray.scripts.scripts:start.make_context")


class StartCommand:
    """Ray's click command. `options` names its options, and `flags` those that take no value."""

    def __init__(self) -> None:
        _import_command_line()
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
        """Parses the arguments without starting anything. Returns click's complaint, if any."""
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
        self, arguments: list[str], temp_dir: str, spec: NodeSpec, preforked: PreforkedServices
    ) -> StartedNode:
        """Starts the node, with a subclass in place of Ray's node class."""
        import ray._private.node

        made: list[Any] = []
        is_head = spec.is_head
        node_class = with_own_spill_folder(recording_node_class(temp_dir, made))
        for extend in (
            with_gcs_wait,
            with_agent_port,
            with_client_sessions_on_head,
            with_late_client_server,
            preforked.extend,
            with_store_unmapping,
            with_serve_guard,
        ):
            node_class = extend(node_class)
        node_class = with_late_dashboard(with_own_log_monitor(node_class, is_head), preforked)
        if is_head and (preforked.lazy_dashboard or not spec.dashboard_host):
            node_class = with_train_lookup(node_class)
        keep_early_errors()
        start_services_guarded()
        # Ray 2.61 deprecates JSON for --labels, but Ray 2.37 reads no other form.
        warnings.filterwarnings("ignore", "passing node labels", DeprecationWarning)
        with replaced(ray._private.node, "Node", node_class):
            self._command.main(arguments, "ray start", standalone_mode=False)
        if not made:
            raise UnsupportedRay("`ray start` no longer makes a ray._private.node.Node")
        return StartedNode(made[0], is_head)


def _import_command_line() -> None:
    """Imports it without the unused subcommands. If that fails, an ordinary import follows."""
    sys.modules.update(dict.fromkeys(_UNUSED_SUBCOMMANDS))  # type: ignore[arg-type]
    try:
        with LEAN_IMPORT.attempt():
            importlib.import_module("ray.scripts.scripts")
    finally:
        for name in _UNUSED_SUBCOMMANDS:
            del sys.modules[name]
