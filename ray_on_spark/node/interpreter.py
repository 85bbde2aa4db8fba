"""What a new process of this Python needs, to import what this one can."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import sysconfig

from .ray_compat.installation import ray_folder

_ASK = "import json, sys; print(json.dumps(sys.path))"


@functools.cache
def missing_paths() -> list[str]:
    """Nothing, unless a launcher such as PEX put Ray on the path after Python had started."""
    if (folder := ray_folder()) is None:
        return []
    rays = str(folder.parent)
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if rays in (sysconfig.get_path("platlib"), *given):
        return []
    asked = subprocess.run([sys.executable, "-c", _ASK], capture_output=True, check=True)
    its_own = json.loads(asked.stdout.splitlines()[-1])
    return [] if rays in its_own else [it for it in sys.path if it and it not in its_own]
