"""Ships this package's source to executors, which do not have ray-on-spark installed.

The source travels as a zip archive inside each Spark task. It is used in two ways:

- The task imports it with `zipimport`, from a file that has no name (`portable`).
- A node's own processes run an unpacked copy in the node's folder (`write_code`). They cannot use
  the archive: Ray runs two of the files by path, and `zipimport` caches no bytecode, so each
  process would compile every module again.
"""

from __future__ import annotations

import functools
import hashlib
import io
import sys
import zipfile
import zlib
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

_PACKAGE = "ray_on_spark_node"  # this package's name in the archive
_SHIPPED_FOLDERS = ("", "head/", "ray_compat/")
_MAIN = f"""import importlib, sys
importlib.import_module("{_PACKAGE}." + sys.argv[1]).main()
"""


def portable(module: str, function: str, *arguments: Any) -> Callable[[Any], str]:
    """Returns a function for a Spark task, which calls `module.function(*arguments, last)`.

    The result pickles by value, so it must use nothing from this module but constants and the
    standard library.
    """
    compressed = _compressed_archive()
    # Spark reuses Python workers, and one may already have imported another release's copy.
    package = f"{_PACKAGE}_{hashlib.sha256(compressed).hexdigest()[:12]}"

    def call(last: Any) -> str:
        import importlib
        import os
        import tempfile
        import types

        if package not in sys.modules:
            # A file without a name cannot be left behind, and no other user can open it.
            try:
                file: Any = os.fdopen(os.memfd_create(package), "wb")
            except (AttributeError, OSError):  # macOS, or a Python built for glibc before 2.27
                place = None if os.access("/tmp", os.W_OK) else "/dev/shm"  # a read-only root
                file = tempfile.TemporaryFile(dir=place)  # noqa: SIM115
            file.write(zlib.decompress(compressed))
            file.flush()
            descriptors = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
            path = f"{descriptors}/{file.fileno()}"
            # Python finds the submodules through `__path__`. The package keeps the file open.
            shipped = types.ModuleType(package)
            vars(shipped).update(__path__=[f"{path}/{_PACKAGE}"], _file=file, _archive_path=path)
            sys.modules[package] = shipped
        target = getattr(importlib.import_module(f"{package}.{module}"), function)
        return str(target(*arguments, last))

    return call


def write_code(folder: Path) -> None:
    """Unpacks the source into a new, owner-only folder.

    `python FOLDER MODULE` then runs the `main` of that module.
    """
    folder.mkdir(mode=0o700)
    with zipfile.ZipFile(io.BytesIO(archive())) as files:
        files.extractall(folder)


@functools.cache
def archive() -> bytes:
    """This package as an uncompressed zip archive. The same source gives the same bytes."""
    if path := getattr(sys.modules[__package__], "_archive_path", None):  # set by `portable`
        with open(path, "rb") as shipped:
            shipped.seek(0)  # on macOS it shares its position with the original descriptor
            return shipped.read()
    sources = {
        f"{_PACKAGE}/{folder}{file.name}": file.read_text(encoding="utf-8")
        for folder in _SHIPPED_FOLDERS
        for file in resources.files(__package__).joinpath(folder).iterdir()
        if file.name.endswith(".py")
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as files:
        for name, text in sorted({"__main__.py": _MAIN, **sources}.items()):
            files.writestr(zipfile.ZipInfo(name), text)
    return buffer.getvalue()


@functools.cache
def _compressed_archive() -> bytes:
    """The driver's JVM keeps several copies for each worker's job, so the size matters.

    Compressing the whole archive gives a much smaller result than compressing each file.
    """
    return zlib.compress(archive(), 9)
