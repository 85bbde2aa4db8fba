"""Counts a pod's memory as a cgroup would, and shows it in plain files in the cgroup's place."""

import contextlib
import os
import re
import time

_SECONDS_BETWEEN_WALKS = 2


class Meter:
    """Anonymous and shared pages count once each, and the file cache does not count.

    Only a walk of the page tables tells which pages forked processes share. That walk is slow,
    so between two of them the meter adds what the kernel's cheap counters have gained.
    """

    def __init__(self, root, limit, memory_volumes):
        self._root = root
        self._limit = limit
        self._volumes = [f"{root}{path}" for path in memory_volumes]
        self._seen = set()
        self._counted_twice = {}  # By process id.
        self._unnamed_shared = 0
        self._next_walk = 0
        self._write("memory.max", limit or "max")
        self._write("cpu.max", "max 100000")
        self._write("cpu.stat", "usage_usec 0")  # In a pod, Ray logs errors without it.
        self._publish(0, 0)

    def measure(self):
        """Bytes in use, or None if the pod has ended."""
        with contextlib.suppress(OSError):
            pids = self._settled_pids()
            counts = self._count()
            stale = pids != self._counted_twice.keys() or time.monotonic() > self._next_walk
            if stale or (self._limit and sum(counts) > self._limit):
                self._walk_page_tables(pids)
                counts = self._count()
            self._publish(*counts)
            return sum(counts)
        return None

    def _settled_pids(self):
        """Those seen twice: until it runs its program, a spawned child shows its parent's pages."""
        before = self._seen
        self._seen = {it for it in os.listdir(self._root / "proc") if it.isdigit() and it != "1"}
        return before & self._seen

    def _count(self):
        anonymous = sum(
            max(_bytes(self._read(pid, "status"), "RssAnon") - excess, 0)
            for pid, excess in self._counted_twice.items()
        )
        volumes = map(os.statvfs, self._volumes)
        in_files = sum((it.f_blocks - it.f_bfree) * it.f_frsize for it in volumes)
        return anonymous, in_files + self._unnamed_shared

    def _walk_page_tables(self, pids):
        self._counted_twice, objects = {}, {}
        for pid in pids:
            rollup = self._read(pid, "smaps_rollup")
            self._counted_twice[pid] = _bytes(rollup, "Anonymous") - _bytes(rollup, "Pss_Anon")
            if _bytes(rollup, "Pss_Shmem"):
                objects |= self._unnamed_objects(pid)
        self._unnamed_shared = sum(objects.values())
        self._next_walk = time.monotonic() + _SECONDS_BETWEEN_WALKS

    def _unnamed_objects(self, pid):
        """Sizes by inode of the mapped shared memory that is in no volume."""
        sizes = {}
        pattern = r"^0*(\w+)-0*(\w+) ...s .* /(?:dev/zero |memfd:|SYSV)"
        for start, end in re.findall(pattern, self._read(pid, "maps"), re.MULTILINE):
            with contextlib.suppress(OSError):
                found = os.stat(f"{self._root}/proc/{pid}/map_files/{start}-{end}")
                sizes[found.st_ino] = found.st_blocks * 512
        return sizes

    def _read(self, pid, name):
        try:
            return (self._root / "proc" / pid / name).read_text(errors="replace")
        except OSError:  # The process has ended.
            return ""

    def _publish(self, anonymous, shared):
        # Ray takes the file cache off the total, and ignores a cgroup that lacks those two lines.
        stat = f"anon {anonymous}\nshmem {shared}\ninactive_file 0\nactive_file 0"
        self._write("memory.stat", stat)
        self._write("memory.current", anonymous + shared)

    def _write(self, name, value):
        draft = self._root / "sys/fs/cgroup/.draft"
        draft.write_text(f"{value}\n")
        draft.chmod(0o444)
        draft.replace(draft.with_name(name))


def _bytes(text, field):
    found = re.search(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE)
    return int(found[1]) << 10 if found else 0
