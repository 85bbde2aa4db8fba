"""Has the raylet start its Python workers through `shedding_worker`, where a node asks for that."""

from __future__ import annotations

import os
from typing import Any

from . import shedding_worker
from .features import Extra
from .worker_scripts import with_worker_script, worker_script_interfaces

SHEDDING = Extra(
    "an object store that YARN does not count again for each process",
    *worker_script_interfaces(),
)


def with_shedding_workers(base: Any) -> Any:
    if shedding_worker.STORE_SIZE not in os.environ or not SHEDDING.is_available():
        return base
    script, variable = shedding_worker.__file__, shedding_worker.RAYS_SCRIPT
    return with_worker_script(base, script, variable, SHEDDING.attempt)
