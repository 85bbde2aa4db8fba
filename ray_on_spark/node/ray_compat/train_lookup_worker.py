"""A script that is Ray's Python worker, in which Train asks the GCS whether an actor lives.

Train's watchdogs run on the head and ask the dashboard. Without one they hang, and then fail.
"""

from __future__ import annotations

import os
import runpy
import sys
from typing import Any

NEXT_SCRIPT = "RAY_ON_SPARK_SCRIPT_AFTER_LOOKUP"


def is_actor_alive(actor_id: str, timeout: float) -> bool:
    from ray._private.state import actors

    return bool(actors(actor_id).get("State", "DEAD") != "DEAD")


def _patch(module: Any) -> None:
    module.is_actor_alive = is_actor_alive


if __name__ == "__main__":
    from import_hook import after_import  # type: ignore[import-not-found]  # beside this script

    del sys.modules["import_hook"]  # a user's module may have that name
    sys.argv[0] = os.environ[NEXT_SCRIPT]
    sys.path[0] = os.path.dirname(sys.argv[0])
    with after_import("ray.train.v2._internal.state.util", _patch):
        runpy.run_path(sys.argv[0], run_name="__main__")
