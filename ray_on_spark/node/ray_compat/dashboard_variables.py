"""Keeps Ray's dashboard from calling out."""

from __future__ import annotations

import os
import site
from pathlib import Path

from .features import Extra
from .interfaces import Wording

SILENT_DASHBOARD = Extra(
    "a dashboard that contacts nothing while usage statistics are off",
    Wording("dashboard/modules/usage_stats/usage_stats_head.py", ("~/ray_bootstrap_config.yaml",)),
    Wording("_[cp]*/usage/usage_lib.py", ("RAY_USAGE_STATS_REPORT_URL",)),
)


def silent_dashboard(home: Path) -> dict[str, str]:
    """Variables for a dashboard that contacts nothing.

    Even with usage statistics off, it asks the cloud metadata addresses where it runs unless HOME
    has a cluster config, and then tells Ray's usage server that statistics are off.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "PYTHONUSERBASE": site.getuserbase(),
        "HOME": str(home),
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
    }
