"""Links under a fixed path to a node's files, where monitoring and log shippers look for Ray's."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from .folder import PREFIX, NodeFolder

_NAMES = ("session_latest", "prom_metrics_service_discovery.json")


def publish(folder: NodeFolder, stable_dir: str, take_over: bool) -> bool:
    """A host has one such path, for its head or else its first worker. True if that is new."""
    # As in any Ray, other users can then reach Ray's files. Ours are owner-only, each by itself.
    folder.path.chmod(0o711)
    latest = Path(stable_dir, _NAMES[0])
    if latest.exists() and _node_of(latest) != folder.path and not take_over:
        return False
    is_new = not latest.parent.exists()
    latest.parent.mkdir(parents=True, exist_ok=True)
    for link in (Path(stable_dir, name) for name in _NAMES):
        if _node_of(link) != folder.path:
            draft = link.with_name(f".{folder.path.name}")
            draft.symlink_to(folder.ray / link.name)
            try:
                draft.replace(link)
            finally:
                draft.unlink(missing_ok=True)
    return is_new


def withdraw(folder: NodeFolder, stable_dir: str | None, with_folder: bool = False) -> None:
    for link in (Path(stable_dir, name) for name in _NAMES) if stable_dir else ():
        with contextlib.suppress(OSError):
            if _node_of(link) == folder.path:
                link.unlink()
                if with_folder:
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
    return node if node.name.startswith(PREFIX) else None
