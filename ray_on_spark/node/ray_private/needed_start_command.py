"""Ray's command line, without a process of its own."""

from __future__ import annotations

import sys
import warnings

from .needed_node import StartedNode, quick_node_class

# Other subcommands of `ray`. Its CLI does without them if they fail to import, and starts faster.
_UNUSED_SUBCOMMANDS = (
    "ray.util.state.state_cli",
    "ray.dashboard.modules.job.cli",
    "ray.serve.scripts",
)


class StartCommand:
    """`ray start`, run in this process."""

    def __init__(self) -> None:
        sys.modules.update(dict.fromkeys(_UNUSED_SUBCOMMANDS))  # type: ignore[arg-type]
        from ray.scripts.scripts import start

        for name in _UNUSED_SUBCOMMANDS:
            del sys.modules[name]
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

    def run(self, arguments: list[str], temp_dir: str) -> StartedNode:
        import ray._private.node

        ray._private.node.Node = quick = quick_node_class(temp_dir)
        # JSON is the one form of --labels that every supported release reads.
        warnings.filterwarnings("ignore", "passing node labels", DeprecationWarning)
        self._command.main(arguments, "ray start", standalone_mode=False)
        return StartedNode(quick.instance)
