"""A script that is Ray's Python worker, and keeps the object store's pages out of its own RSS.

YARN adds up its processes' RSS, so it counts a page of the store once for each process that has
ever touched it. A page that is shed stays in the store, and the next touch maps it again.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
import runpy
import sys
import threading
import time

RAYS_SCRIPT = "RAY_ON_SPARK_WORKER_SCRIPT"
STORE_SIZE = "RAY_ON_SPARK_STORE_BYTES"
_SECONDS_BETWEEN_SHEDDINGS = 0.5
_SHARED_MAPPING = re.compile(rb"^(\w+)-(\w+) rw-s .*/plasma\w{6} \(deleted\)$", re.MULTILINE)


def shed_store(size: int) -> None:
    with open("/proc/self/maps", "rb") as maps:
        found = [(int(a, 16), int(b, 16)) for a, b in _SHARED_MAPPING.findall(maps.read())]
    # The store alone stays mapped. An object that did not fit there has a mapping that may go at
    # any moment, and private memory that took its place would be zeroed.
    for start, end in found:
        if abs(end - start - size) <= 2 * mmap.PAGESIZE:
            where, length = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(where, length, mmap.MADV_DONTNEED)


def _keep_shedding(size: int) -> None:
    while True:
        time.sleep(_SECONDS_BETWEEN_SHEDDINGS)
        shed_store(size)


if __name__ == "__main__":
    sys.argv[0] = os.environ[RAYS_SCRIPT]
    sys.path[0] = os.path.dirname(sys.argv[0])
    threading.Thread(target=_keep_shedding, args=[int(os.environ[STORE_SIZE])], daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")
