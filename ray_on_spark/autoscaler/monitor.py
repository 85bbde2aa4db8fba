"""The process of Ray's autoscaler. Its arguments are the autoscaler's script and that script's.

Autoscaler v2 reports every task that waits for a cluster at its maximum as infeasible, and Ray
then warns the user that it can never run. Here only what no group fits is reported so.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from ..node.ray_private.needed_autoscaler import run_autoscaler
from .request import Request

_CONFIG_OPTION = "--autoscaling-config="


def main() -> None:
    command = sys.argv[1:]
    (config,) = [it.removeprefix(_CONFIG_OPTION) for it in command if it.startswith(_CONFIG_OPTION)]
    types = json.loads(Path(config).read_bytes())["available_node_types"].values()

    def fits_a_group(plain: dict[str, Any]) -> bool:
        request = Request.read(plain)
        return any(request.copies_on(it["resources"], it["labels"]) for it in types)

    run_autoscaler(command, fits_a_group)
