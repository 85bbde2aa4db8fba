"""Whether a raylet has tasks in its own queue. Ray's demand leaves out those tied to one node."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

# How often the raylet writes its state. Ray's own is ten seconds.
VARIABLES = {"RAY_debug_dump_period_milliseconds": "1000"}
_A_QUEUE = re.compile(r"^(Dispatch|Grant) queue length: [1-9]", re.MULTILINE)


def has_queued_tasks(ray_logs: Path, since: float) -> bool:
    """By what it wrote after that time. If this cannot tell, the worker returns only later."""
    state = ray_logs / "debug_state.txt"
    with contextlib.suppress(OSError):
        if state.stat().st_mtime > since:
            return bool(_A_QUEUE.search(state.read_text(errors="replace")))
    return False
