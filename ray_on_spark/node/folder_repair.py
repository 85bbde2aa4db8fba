"""Protects a running node's folder from temp-file cleaners, such as systemd-tmpfiles."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import stat
import time
from collections.abc import Callable
from pathlib import Path

from .folder import NodeFolder

_SECONDS_BETWEEN_TOUCHES = 600.0
_LARGEST_COPY = 64 << 10
_LOG_FOLDERS = ("old", "events", "export_events", "autoscaler")


class FolderRepair:
    """Defends the folder in three ways.

    It locks the folder, which some cleaners respect. It touches old files, so that they look new.
    And it remembers the folders, links, sockets and small files that Ray's new processes need, and
    restores any that disappear.
    """

    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._real = folder.real
        self._is_linked = folder.path.is_symlink()
        self._restorers: dict[Path, Callable[[], object]] = {}
        self._touched_at = time.monotonic()
        with contextlib.suppress(OSError):  # systemd-tmpfiles skips a locked folder
            fcntl.flock(os.open(self._real, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def run(self) -> None:
        """The supervisor calls this every second."""
        if self._is_linked and not self._folder.path.is_symlink():
            # Ray makes missing folders by their full path, and so puts one where the link was.
            shutil.rmtree(self._folder.path, ignore_errors=True)
        for path, restore in self._restorers.items():  # parents come first
            if not os.path.lexists(path):
                with contextlib.suppress(OSError):
                    restore()
        with contextlib.suppress(OSError):
            self._folder.hold()
        self._remember_contents()
        now = time.monotonic()
        if now - self._touched_at >= _SECONDS_BETWEEN_TOUCHES:
            self._touched_at = now
            self._touch()

    def _remember_contents(self) -> None:
        ray = self._real / self._folder.ray.name
        session = (ray / "session_latest").resolve()
        tls = ray / self._folder.tls.name
        places = (ray, session, session / "sockets", tls)
        folder = self._folder
        found = [self._real, folder.path, folder.proxy_socket, folder.slot_socket, ray]
        found += (it for place in places for it in place.glob("*"))
        # Listed by name, because a long-lived node has too many logs to list every second.
        found += (session / "logs" / name for name in _LOG_FOLDERS)
        for path in found:
            with contextlib.suppress(OSError):
                self._remember(path)

    def _remember(self, path: Path) -> None:
        info = path.lstat()
        if path.name.startswith("tmp") or path.suffix == ".tmp":
            return  # about to be renamed
        if stat.S_ISREG(info.st_mode) and info.st_size <= _LARGEST_COPY:
            self._restorers[path] = functools.partial(path.write_bytes, path.read_bytes())
        elif path in self._restorers:
            return
        elif stat.S_ISDIR(info.st_mode):
            self._restorers[path] = functools.partial(path.mkdir, stat.S_IMODE(info.st_mode))
        elif stat.S_ISLNK(info.st_mode):
            self._restorers[path] = functools.partial(path.symlink_to, path.readlink())
        elif stat.S_ISSOCK(info.st_mode) and hasattr(os, "O_PATH"):
            # A socket cannot be recreated, but a link to an open descriptor of it still works.
            held = f"/proc/{os.getpid()}/fd/{os.open(path, os.O_PATH)}"
            self._restorers[path] = functools.partial(path.symlink_to, held)

    def _touch(self) -> None:
        """Touches spilled objects, runtime environments and the like. Logs keep their times."""
        old = time.time() - _SECONDS_BETWEEN_TOUCHES
        for place, folders, files in os.walk(self._real):
            folders[:] = [name for name in folders if name != "logs"]
            for path in (place, *(os.path.join(place, name) for name in files)):
                with contextlib.suppress(OSError):
                    if os.lstat(path).st_mtime < old:
                        os.utime(path, follow_symlinks=False)
