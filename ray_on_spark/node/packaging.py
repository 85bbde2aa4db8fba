"""Makes this package travel with a Spark task, to executors that do not have it."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any

# Set by the importer below on executors, where the package exists only in memory.
_shipped: dict[str, str] | None = globals().get("__shipped_sources__")


@functools.cache
def sources() -> dict[str, str]:
    """Module name to source text."""
    return _shipped or {
        file.name.removesuffix(".py"): file.read_text(encoding="utf-8")
        for file in resources.files(__package__).iterdir()
        if file.name.endswith(".py")
    }


@functools.cache
def _package_name() -> str:
    # Spark reuses Python workers, and one may hold another release's copy.
    digest = hashlib.sha256(repr(sorted(sources().items())).encode()).hexdigest()
    return f"ray_on_spark_node_{digest[:12]}"


def portable(module: str, function: str, *arguments: Any) -> Callable[[Any], str]:
    """`module.function` with its first arguments bound, in a form that pickles by value."""
    texts, package = sources(), _package_name()

    def call(last_argument: Any) -> str:
        import importlib.abc
        import importlib.util
        import sys

        class Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
            def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
                if name.partition(".")[0] == package:
                    return importlib.util.spec_from_loader(name, self, is_package=name == package)
                return None

            def exec_module(self, loading: Any) -> None:
                name = loading.__name__.partition(".")[2] or "__init__"
                loading.__shipped_sources__ = texts
                exec(compile(texts[name], f"<ray_on_spark.node.{name}>", "exec"), vars(loading))

        if package not in sys.modules:
            sys.meta_path.append(Importer())
        target = getattr(importlib.import_module(f"{package}.{module}"), function)
        return str(target(*arguments, last_argument))

    return call
