"""A script that runs one of Ray's services with the guard on its HTTP ports.

    python guarded_service.py RAYS_SCRIPT [ARGUMENTS...]

The service is the dashboard, the dashboard agent or the runtime-env agent. `http_servers.py` says
which releases need this.
"""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any


def _load_guards() -> Any:
    """This package is not on `sys.path`, and on an executor it has another name."""
    package = Path(__file__).parents[1]
    sys.path.insert(0, str(package.parent))
    try:
        return importlib.import_module(f"{package.name}.ray_compat.http_servers")
    finally:
        del sys.path[0]


if __name__ == "__main__":
    del sys.argv[0]
    script = sys.argv[0]
    sys.path[0] = os.path.dirname(script)
    guards = _load_guards()
    guards.guard_service(guards.HttpGuard.of_this_node(), script.endswith("/dashboard.py"))
    # With runpy this would stop being the main module, which multiprocessing runs in each child.
    exec(
        compile(Path(script).read_bytes(), script, "exec", dont_inherit=True),
        {"__name__": "__main__", "__file__": script},
    )
elif __name__ == "__mp_main__":  # a dashboard module that runs in a child process
    guards = _load_guards()
    guards.call_agents_with_key(guards.HttpGuard.of_this_node())
