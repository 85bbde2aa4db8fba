"""The process of Ray's autoscaler. Its arguments are the autoscaler's script and that script's.

Autoscaler v2 reports every task that waits for a cluster at its maximum as infeasible, and Ray
then warns the user that it can never run. So it does of one that only a busy or parked node fits.
Here only what no group and no node fits is reported so.
"""

from __future__ import annotations

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

from ..node.ray_compat.autoscaler import run_autoscaler
from ..node.ray_compat.gcs import Gcs
from ..node.ray_compat.http_guard import HttpGuard
from ..node.ray_compat.http_servers import guard_metrics
from .request import Request

_SECONDS_TO_REMEMBER_NODES = 0.5


def main() -> None:
    command = sys.argv[1:]
    options = dict(it.split("=", 1) for it in command[1:])
    config = json.loads(Path(options["--autoscaling-config"]).read_bytes())
    groups = [(it["resources"], it["labels"]) for it in config["available_node_types"].values()]
    gcs = functools.cache(lambda: Gcs(options["--gcs-address"]))

    @functools.lru_cache(maxsize=1)
    def nodes(_moment: float) -> list[tuple[Any, Any]]:
        return [(it["total"], it["labels"]) for it in gcs().load("v2")["nodes"].values()]

    def can_run(plain: dict[str, Any]) -> bool:
        fits = Request.read(plain).copies_on
        return any(fits(*it) for it in groups) or any(
            fits(*it) for it in nodes(time.monotonic() // _SECONDS_TO_REMEMBER_NODES)
        )

    if guard := HttpGuard.of_this_node():
        guard_metrics(guard)
    run_autoscaler(command, can_run)
