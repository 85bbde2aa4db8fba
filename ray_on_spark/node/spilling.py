"""How many bytes of a node's objects are on disk because its store was full."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path


def spilled_bytes(folders: Iterable[str], ray_node_id: str) -> int:
    total = 0
    for folder in folders:
        with contextlib.suppress(OSError):
            for file in os.scandir(Path(folder, f"ray_spilled_objects_{ray_node_id}")):
                with contextlib.suppress(OSError):  # freed meanwhile
                    total += file.stat().st_size
    return total
