"""Links to a node's logs and metrics targets from a fixed folder, `stable_dir`.

Each node's own folder has a random name, but Prometheus and log shippers need a fixed path.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from pathlib import Path

from .folder import PREFIX, NodeFolder

_SESSION = "session_latest"
_TARGETS = "prom_metrics_service_discovery.json"
_NAMES = (_SESSION, _TARGETS)


def publish(folder: NodeFolder, stable_dir: str, take_over: bool, is_open: bool) -> bool:
    """Creates or refreshes the links. Returns True if it had to create `stable_dir`.

    A host has one set of links. They belong to its head, which passes `take_over`, or else to its
    first worker.

    Ray lets everyone write to its folders, which amounts to letting them run code. So other users
    may enter the node's folder only if the cluster `is_open`, that is, has no authentication. Even
    then, each of our own files in it is owner-only.
    """
    if is_open:
        folder.path.chmod(0o711)
    latest = Path(stable_dir, _SESSION)
    if latest.exists() and _node_of(latest) != folder.path.name and not take_over:
        return False
    is_new = not latest.parent.exists()
    latest.parent.mkdir(parents=True, exist_ok=True)
    copy = _copy_of_targets(folder, stable_dir)
    with contextlib.suppress(FileNotFoundError):  # only a head with a dashboard has the file
        _update(copy, (folder.ray / _TARGETS).read_bytes())
    for name, target in zip(_NAMES, (folder.ray / _SESSION, copy), strict=True):
        if _node_of(link := Path(stable_dir, name)) != folder.path.name:
            draft = link.with_name(f".{folder.path.name}")
            draft.symlink_to(target)
            try:
                draft.replace(link)
            finally:
                draft.unlink(missing_ok=True)
    return is_new


def withdraw(folder: NodeFolder, stable_dir: str | None, with_folder: bool = False) -> None:
    """Removes the links if they still lead to this node, and `with_folder` also `stable_dir`."""
    if not stable_dir:
        return
    with contextlib.suppress(OSError):
        _copy_of_targets(folder, stable_dir).unlink()
    for link in (Path(stable_dir, name) for name in _NAMES):
        with contextlib.suppress(OSError):
            if _node_of(link) == folder.path.name:
                link.unlink()
                if with_folder:
                    link.parent.rmdir()  # if nothing else is there


def withdraw_address(file: Path, address: str) -> None:
    """Removes Ray's address file, unless another cluster has since written to it."""
    with contextlib.suppress(OSError):
        if file.read_text() == address:
            file.unlink()
            file.parent.rmdir()


def _copy_of_targets(folder: NodeFolder, stable_dir: str) -> Path:
    """A public copy of the metrics targets, for a Prometheus that runs as another user."""
    return Path(stable_dir, f".{folder.path.name}.targets")


def _update(file: Path, content: bytes) -> None:
    if not file.exists() or file.read_bytes() != content:
        with tempfile.NamedTemporaryFile(dir=file.parent, prefix=".", delete=False) as draft:
            draft.write(content)
        os.chmod(draft.name, 0o644)
        os.replace(draft.name, file)


def _node_of(link: Path) -> str | None:
    """The name of the node folder that a link belongs to."""
    try:
        found = re.search(rf"{PREFIX}\w+(?=/ray/[^/]+$|\.targets$)", os.readlink(link))
    except OSError:
        return None
    return found[0] if found else None
