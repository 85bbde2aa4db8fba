"""Environment variables for Ray's dashboard and client server, but not for the user's tasks.

As of Ray 2.61, these services need three corrections:

- The dashboard calls out to the network even when usage statistics are off.
- The dashboard leaves temp folders behind when it is killed, so TMPDIR is the node's folder.
- The client server forks during gRPC calls, and gRPC's fork handlers can then crash it.
"""

from __future__ import annotations

import contextlib
import os
import site
import subprocess
from pathlib import Path
from typing import Any

from .features import OptionalFeature
from .interfaces import SourceText
from .patching import replaced

SILENT_DASHBOARD = OptionalFeature(
    "a dashboard that contacts nothing while usage statistics are off",
    SourceText(
        "dashboard/modules/usage_stats/usage_stats_head.py", ("~/ray_bootstrap_config.yaml",)
    ),
    SourceText("_[cp]*/usage/usage_lib.py", ("RAY_USAGE_STATS_REPORT_URL",)),
)


def silent_dashboard(home: Path) -> dict[str, str]:
    """The variables that keep the dashboard from contacting anything.

    With usage statistics off, it still asks the cloud metadata addresses where it runs, unless HOME
    has a cluster config. It then tells Ray's usage server that statistics are off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(home),
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
    }


def with_service_variables(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Adds the variables if `ray start` launches one of the services inside this block.

    That happens only if `fast_start.py` cannot defer them. Otherwise the head proxy starts them
    later, with the same variables in its own environment.
    """
    launch: Any = subprocess.Popen.__init__

    def launch_with_variables(process: Any, args: Any, *others: Any, **options: Any) -> None:
        if not isinstance(args, str) and (added := _variables_for(list(map(str, args)), folder)):
            options["env"] = {**(options.get("env") or os.environ), **added}
        launch(process, args, *others, **options)

    return replaced(subprocess.Popen, "__init__", launch_with_variables)


def _variables_for(command: list[str], folder: Path) -> dict[str, str]:
    is_dashboard = any(it.endswith("/dashboard.py") for it in command)
    if not is_dashboard and "ray.util.client.server" not in command:
        return {}
    forking = os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "0")
    variables = {"TMPDIR": str(folder), "GRPC_ENABLE_FORK_SUPPORT": forking}
    if is_dashboard and os.environ.get("RAY_USAGE_STATS_ENABLED") == "0":
        variables |= silent_dashboard(folder)
    return variables
