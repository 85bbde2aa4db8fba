"""Makes this package travel with a Spark task, to executors that do not have it."""

from __future__ import annotations

import functools
import hashlib
import json
import zlib
from collections.abc import Callable
from importlib import resources
from typing import Any

_FOLDERS_THAT_TRAVEL = ("", "head/", "ray_compat/")
# Set by the importer below on executors, where the package exists only in memory.
_shipped: dict[str, str] | None = globals().get("__shipped_sources__")


@functools.cache
def sources() -> dict[str, str]:
    """Each file's path in this package, to its text."""
    return _shipped or {
        folder + file.name: file.read_text(encoding="utf-8")
        for folder in _FOLDERS_THAT_TRAVEL
        for file in resources.files(__package__).joinpath(folder).iterdir()
        if file.name.endswith(".py")
    }


@functools.cache
def _packed() -> bytes:
    """The driver's JVM keeps several copies for each node's job."""
    return zlib.compress(json.dumps(sources(), sort_keys=True).encode())


def portable(module: str, function: str, *arguments: Any) -> Callable[[Any], str]:
    """`module.function` with its first arguments bound, in a form that pickles by value."""
    packed = _packed()
    # Spark reuses Python workers, and one may hold another release's copy.
    package = f"ray_on_spark_node_{hashlib.sha256(packed).hexdigest()[:12]}"

    def call(last_argument: Any) -> str:
        import importlib.abc
        import importlib.util
        import sys

        texts = json.loads(zlib.decompress(packed))

        def file_of(name: str) -> str | None:
            top, *inner = name.split(".")
            files = ("/".join([*inner, "__init__.py"]), "/".join(inner) + ".py")
            return next((it for it in files if top == package and it in texts), None)

        class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
            def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
                if file := file_of(name):
                    is_package = file.endswith("__init__.py")
                    return importlib.util.spec_from_loader(name, self, is_package=is_package)
                return None

            def exec_module(self, loading: Any) -> None:
                file = str(file_of(loading.__name__))
                loading.__shipped_sources__ = texts
                exec(compile(texts[file], f"<ray_on_spark/node/{file}>", "exec"), vars(loading))

        if package not in sys.modules:
            sys.meta_path.append(Importer())
        target = getattr(importlib.import_module(f"{package}.{module}"), function)
        return str(target(*arguments, last_argument))

    return call
