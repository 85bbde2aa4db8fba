"""A node's folder, which holds Ray's temp dir, this package's code, and the node's secrets.

Only its owner can enter it. Every process that needs it holds a shared lock on a file inside. A
folder whose lock nobody holds is abandoned: the next node that starts or ends on the host kills
whatever is left of that node and removes the folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from . import processes

PREFIX = "ros-"
_LOCK = "ray-on-spark.lock"
_TMP = Path("/tmp")
# Many pods have a read-only root, where only /dev/shm can be written.
_SHORT_ROOT = next((it for it in (_TMP, Path("/dev/shm")) if os.access(it, os.W_OK)), _TMP)
# A Unix socket's path may have 107 bytes, and Ray's sockets add up to 71 to the folder's path.
_LONGEST_PATH = 36


class NodeFolder:
    """The paths in one node's folder, and this process's lock on it.

    `path` is always short. If the folder is under another `temp_root`, `path` is a link in /tmp and
    `real` is the folder itself.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.real = Path(os.path.realpath(path))  # resolved now, in case the link is deleted
        self.launch_log = self.path / "launch.log"
        self.ray = self.path / "ray"  # one level down, because Ray opens its temp dir to everyone
        self.ray_logs = self.ray / "session_latest" / "logs"
        self.code = self.path / "code"
        self.secret = self.path / "job_server_secret"
        self.job_server_authority = self.path / "job_server_ca.crt"
        self.tls = self.ray / "tls"  # a Ray worker in a container sees only Ray's temp dir
        self.connection_variables = self.path / "connect.sh"
        self.proxy_socket = self.path / "proxy"
        self.slot_socket = self.path / "slots"
        self.autoscaler_config = self.path / "autoscaler.json"
        self.events = self.path / "events.jsonl"
        self.record = self.path / "cluster.json"
        # A second lock beside the link, for processes in which the link's target is not mounted.
        self.link_lock = _SHORT_ROOT / f".{self.path.name}.lock"
        self._lock: IO[str] | None = None
        self._link_lock: IO[str] | None = None
        self._written: dict[Path, str] = {}
        self._writing = threading.RLock()

    @classmethod
    def create(cls, root: str | None) -> NodeFolder:
        """Creates and locks a new folder under `root`, after removing abandoned ones.

        The link in /tmp keeps socket paths short, and lets `live_folders` find the folder.
        """
        parent = Path(root or _default_root()).absolute()
        parent.mkdir(parents=True, exist_ok=True)
        for place in {parent, _SHORT_ROOT}:
            _remove_abandoned(place)
        real = parent / (PREFIX + os.urandom(4).hex())
        real.mkdir(mode=0o700)
        folder = cls(real)
        try:
            folder._lock = _new_lock(real / _LOCK)
            is_short = len(os.fsencode(real)) <= _LONGEST_PATH
            if parent.samefile(_SHORT_ROOT):
                return folder._seen_through(_SHORT_ROOT / real.name)
            if is_short and not os.access(_SHORT_ROOT, os.W_OK):
                return folder
            folder._link_lock = _new_lock(folder.link_lock)
            (_SHORT_ROOT / real.name).symlink_to(real)
        except BaseException:
            folder.remove()
            raise
        return folder._seen_through(_SHORT_ROOT / real.name)

    def hold(self) -> None:
        """Marks the folder as used by this process. Recreates a lock file that was deleted."""
        self._lock = _held(self.path / _LOCK, self._lock)
        if self.path.is_symlink():
            self._link_lock = _held(self.link_lock, self._link_lock)

    def lock_descriptors(self) -> list[int]:
        """A child that inherits these holds the folder from its first moment."""
        return [it.fileno() for it in (self._lock, self._link_lock) if it]

    def open_launch_log(self) -> IO[bytes]:
        """For the output of the node agent, the supervisor and `ray start`."""
        self.launch_log.touch(mode=0o600)
        return self.launch_log.open("ab")

    def write(self, path: Path, text: str) -> None:
        """Writes an owner-only file atomically."""
        draft = path.with_name(path.name + ".new")
        with self._writing:
            draft.touch(mode=0o600)
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
            self._written[path] = text

    def erase(self, path: Path) -> None:
        with self._writing:
            self._written.pop(path, None)
            path.unlink(missing_ok=True)

    def rewrite_missing(self) -> None:
        """Restores the files from `write` that a temp-file cleaner has deleted."""
        with self._writing:
            for path in [it for it in self._written if not it.exists()]:
                with contextlib.suppress(OSError):
                    self.write(path, self._written[path])

    def remove(self) -> None:
        for folder in (self.real, self.path):  # Ray may have made a folder where the link was
            shutil.rmtree(folder, ignore_errors=True)
        for path in (self.path, self.link_lock):
            with contextlib.suppress(OSError):
                path.unlink()
        self._unlock()

    def release(self) -> None:
        """Leaves the folder to the other processes that hold it, or removes it if none does."""
        self._unlock()
        _remove_abandoned(self.real.parent)

    def _unlock(self) -> None:
        for lock in filter(None, (self._lock, self._link_lock)):
            lock.close()

    def _seen_through(self, path: Path) -> NodeFolder:
        same = NodeFolder(path)
        same._lock, same._link_lock = self._lock, self._link_lock
        return same


def live_folders() -> list[NodeFolder]:
    """The folders of this user's running nodes on this host. Removes abandoned ones."""
    remove_abandoned()
    return [NodeFolder(path) for path in _own_entries(_SHORT_ROOT)]


def remove_abandoned() -> None:
    """Removes what is left of this user's dead nodes on this host."""
    _remove_abandoned(_SHORT_ROOT)


def _default_root() -> Path:
    """Never /dev/shm, where logs and spilled objects would take memory."""
    if _SHORT_ROOT == _TMP:
        return _TMP
    local_dirs = os.environ.get("LOCAL_DIRS") or os.environ.get("SPARK_LOCAL_DIRS")
    return Path(local_dirs.split(",")[0] if local_dirs else tempfile.gettempdir())


def _new_lock(path: Path) -> IO[str]:
    """Locks the file before giving it its name, so that it never looks abandoned."""
    lock = tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False)  # noqa: SIM115
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)
        print(*_this_host(), file=lock, flush=True)
        os.replace(lock.name, path)
    except OSError:
        os.unlink(lock.name)
        raise
    return lock


def _held(path: Path, lock: IO[str] | None) -> IO[str]:
    if not path.exists():
        return _new_lock(path)
    if lock is None:
        lock = path.open("r+")
        fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


def _this_host() -> set[str]:
    """The host name survives a reboot. The boot id is the same in all of a host's containers."""
    names = {socket.gethostname()}
    with contextlib.suppress(OSError):
        names.add(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return names


def _own_entries(root: Path) -> Iterator[Path]:
    for path in root.glob(PREFIX + "*"):
        with contextlib.suppress(OSError):
            if path.lstat().st_uid == os.getuid():
                yield path


def _remove_abandoned(root: Path) -> None:
    """Removes a folder only if it is this user's and has our lock file, which nobody holds."""
    for path in _own_entries(root):
        with contextlib.suppress(OSError):
            is_dangling = path.is_symlink() and not path.exists()
            with (NodeFolder(path).link_lock if is_dangling else path / _LOCK).open("r+") as lock:
                # On a shared mount, another host's lock may not be visible here.
                if (made_on := set(lock.read().split())) and not made_on & _this_host():
                    continue
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                link = _SHORT_ROOT / path.name
                abandoned = link if link.resolve() == path.resolve() else path
                processes.kill_marked(str(abandoned))
                NodeFolder(abandoned).remove()
