"""The final usage of this user's last clusters, for other processes to read after the close."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from .reporting.usage import ClusterUsage

RECEIPTS_KEPT = 50

_log = logging.getLogger("ray_on_spark")


class Receipt(BaseModel):
    format: Literal[1] = 1
    cluster_id: str
    closed_at: float = Field(default_factory=time.time)
    usage: ClusterUsage

    def keep(self) -> None:
        """Where it cannot be written, the cluster closes all the same."""
        try:
            folder = _folder()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = folder / f"{self.cluster_id}.new"
            draft.touch(mode=0o600)
            draft.write_text(self.model_dump_json(), encoding="utf-8")
            draft.replace(draft.with_suffix(".json"))
            for path, _ in _read_all()[RECEIPTS_KEPT:]:
                path.unlink(missing_ok=True)
        except (OSError, RuntimeError) as error:  # the second: there is no home folder
            _log.debug("The usage of %s is not kept: %s", self.usage.name, error)


def find_receipt(name: str | None) -> Receipt | None:
    """Of the last cluster to close with this name or id, or of the last of all."""
    with contextlib.suppress(OSError, RuntimeError):
        for _, receipt in _read_all():
            if name in (None, receipt.usage.name, receipt.cluster_id):
                return receipt
    return None


def _read_all() -> list[tuple[Path, Receipt]]:
    """Newest first."""
    found = []
    for path in _folder().glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            found.append((path, Receipt.model_validate_json(path.read_bytes())))
    return sorted(found, key=lambda it: -it[1].closed_at)


def _folder() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local/state") / "ray-on-spark/usage"
