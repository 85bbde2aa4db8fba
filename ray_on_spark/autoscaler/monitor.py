"""The entry point of the process that runs Ray's autoscaler, which Ray calls the monitor.

Its arguments are the path of Ray's script and that script's arguments. It guards the metrics port,
starts a tick as soon as a cluster without workers gets work, and has a request reported as
infeasible only if it fits no worker group and no live node. `node/ray_compat/autoscaler.py` says
why.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic, sleep  # the usual `sleep`: `run_autoscaler` replaces `time.sleep`
from typing import Any

from ..node.ray_compat.autoscaler import run_autoscaler
from ..node.ray_compat.gcs import Gcs
from ..node.ray_compat.http_guard import HttpGuard
from ..node.ray_compat.http_servers import guard_metrics
from .request import Request

_SECONDS_TO_REMEMBER_NODES = 0.5
_SECONDS_BETWEEN_LOOKS = 0.1


def main() -> None:
    command = sys.argv[1:]
    options = dict(it.split("=", 1) for it in command[1:])
    config = json.loads(Path(options["--autoscaling-config"]).read_bytes())
    groups = [(it["resources"], it["labels"]) for it in config["available_node_types"].values()]
    gcs = functools.cache(lambda: Gcs(options["--gcs-address"]))

    @functools.lru_cache(maxsize=1)
    def nodes(_period: float) -> list[tuple[Any, Any]]:
        """The argument changes twice a second, which expires the cache."""
        return [(it["total"], it["labels"]) for it in gcs().load("v2")["nodes"].values()]

    def can_run(plain: dict[str, Any]) -> bool:
        fits = Request.read(plain).copies_on
        return any(fits(*it) for it in groups) or any(
            fits(*it) for it in nodes(monotonic() // _SECONDS_TO_REMEMBER_NODES)
        )

    if guard := HttpGuard.of_this_node():
        guard_metrics(guard)
    run_autoscaler(command, can_run, FirstDemand(lambda: gcs().load("v2")).wait)


class FirstDemand:
    """Ends the autoscaler's wait early when work appears in a cluster that has no worker."""

    def __init__(self, load: Callable[[], dict[str, Any]]) -> None:
        self._load = load
        self._had_demand = False

    def wait(self, seconds: float) -> None:
        deadline = monotonic() + seconds
        with contextlib.suppress(Exception):  # the autoscaler deals with a GCS that fails
            while len((load := self._load())["nodes"]) == 1:
                had_demand = self._had_demand
                self._had_demand = bool(load["requests"] or load["placement_groups"])
                if self._had_demand and not had_demand:
                    return
                if (left := deadline - monotonic()) <= 0:
                    return
                sleep(min(left, _SECONDS_BETWEEN_LOOKS))
            self._had_demand = False
        sleep(max(0, deadline - monotonic()))
