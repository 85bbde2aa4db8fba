"""Links under a fixed path to a node's files, where monitoring and log shippers look for Ray's."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from .folder import NodeFolder

_NAMES = ("session_latest", "prom_metrics_service_discovery.json")


def publish(folder: NodeFolder, stable_dir: str, over_other_nodes: bool) -> None:
    """A host has one such path. It goes to the head, or else to the first worker there."""
    # As in any Ray, other users can then reach Ray's files. Ours are owner-only, each by itself.
    folder.path.chmod(0o711)
    latest = Path(stable_dir, _NAMES[0])
    leads_to = _node_of(latest)
    if leads_to and leads_to != folder.path and latest.exists() and not over_other_nodes:
        return
    latest.parent.mkdir(parents=True, exist_ok=True)
    for link in (Path(stable_dir, name) for name in _NAMES):
        if _node_of(link) != folder.path:
            draft = link.with_name(f".{folder.path.name}")
            draft.symlink_to(folder.ray / link.name)
            try:
                draft.replace(link)
            finally:
                draft.unlink(missing_ok=True)


def withdraw(folder: NodeFolder, stable_dir: str | None) -> None:
    for link in (Path(stable_dir, name) for name in _NAMES) if stable_dir else ():
        with contextlib.suppress(OSError):
            if _node_of(link) == folder.path:
                link.unlink()
                link.parent.rmdir()  # if nothing else is there


def withdraw_address(file: Path, address: str) -> None:
    with contextlib.suppress(OSError):
        if file.read_text() == address:
            file.unlink()
            file.parent.rmdir()


def _node_of(link: Path) -> Path | None:
    """The folder of ours that a link leads into."""
    try:
        node = Path(os.readlink(link)).parent.parent
    except OSError:
        return None
    return node if node.name.startswith("ros-") else None
