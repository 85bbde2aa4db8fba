"""Ways to declare a private interface of Ray, so that it can be checked before it is used.

Each class has a method `fault`, which returns None if the installed Ray has the interface, and
otherwise says what is wrong. The field `since` is the first release that is expected to have it.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .installation import is_tested, ray_folder, release

_ABSENT = object()


@dataclass(frozen=True)
class Name:
    """Something in a module, written `module:name.name`. The names may be protobuf fields."""

    path: str
    call: tuple[int | str, ...] = ()  # how we call it: the positional count, then the keywords
    parameters: tuple[str, ...] = ()  # those that we read when we intercept Ray's calls to it
    of: Any = None  # an instance, to look the last name up in
    since: tuple[int, ...] = ()  # earlier releases may lack it

    def fault(self) -> str | None:
        found, shown = self.find(), self.path.replace(":", ".")
        if found is _ABSENT:
            return f"{shown} is missing"
        if (self.call or self.parameters) and not self._fits(found):
            return f"{shown} has another signature"
        return None

    def find(self) -> Any:
        module, _, names = self.path.partition(":")
        if self.of is not None:
            return getattr(self.of, names.rpartition(".")[2], _ABSENT)
        try:
            found: Any = importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}.") or error.name == "ray":
                raise  # a broken installation, not another release
            return _ABSENT
        for name in names.split("."):
            found = _member(found, name)
        return found

    def _fits(self, function: Any) -> bool:
        try:
            signature = inspect.signature(function)
        except ValueError:
            return True  # compiled code may not show it
        except TypeError:
            return False
        if self.call:
            count, *keywords = self.call
            try:
                signature.bind(*range(int(count)), **dict.fromkeys(map(str, keywords)))
            except TypeError:
                return False
        return signature.parameters.keys() >= set(self.parameters)


@dataclass(frozen=True)
class Attribute:
    """An instance attribute with any one of `names`, checked without creating an instance."""

    owner: str
    names: tuple[str, ...]
    since: tuple[int, ...] = ()

    def fault(self) -> str | None:
        known: set[str] = set()
        for base in getattr(Name(self.owner).find(), "__mro__", ()):
            known.update(vars(base), vars(base).get("__dataclass_fields__", ()))
            for method in filter(inspect.isfunction, vars(base).values()):
                known.update(inspect.unwrap(method).__code__.co_names)
        if known.isdisjoint(self.names):
            return f"{self.owner.replace(':', '.')}.{self.names[0]} is missing"
        return None


@dataclass(frozen=True)
class SourceText:
    """Text in Ray's source files, for a script or for a module that is too slow to import."""

    files: str  # a glob pattern, relative to Ray's folder
    words: tuple[str, ...]
    since: tuple[int, ...] = ()

    def fault(self) -> str | None:
        folder = ray_folder()
        text = b"".join(it.read_bytes() for it in folder.glob(self.files)) if folder else b""
        if not text:
            return f"ray/{self.files} is missing"
        absent = [it for it in self.words if it.encode() not in text]
        return f"{', '.join(absent)} is missing from ray/{self.files}" if absent else None


@dataclass(frozen=True)
class Either:
    """An interface that Ray has renamed."""

    older: Name | SourceText
    newer: Name | SourceText
    since: tuple[int, ...] = ()

    def fault(self) -> str | None:
        return self.older.fault() and self.newer.fault()


@dataclass(frozen=True)
class Behaviour:
    """A behaviour that cannot be checked safely, so it is assumed only on tested releases."""

    what: str
    since: tuple[int, ...] = ()

    def fault(self) -> str | None:
        return None if is_tested() else f"{self.what} is not tested on this release"


Interface = Name | Attribute | SourceText | Either | Behaviour


def faults(interfaces: Iterable[Interface]) -> list[str]:
    """The faults of those interfaces that the installed release is expected to have."""
    return [fault for it in interfaces if release() >= it.since and (fault := it.fault())]


def _member(owner: Any, name: str) -> Any:
    if inspect.isclass(owner):
        message = getattr(owner, "DESCRIPTOR", None)
    else:  # ask the class, because some of Ray's objects raise on any unknown name
        message = owner.message_type if hasattr(type(owner), "message_type") else None
    fields = getattr(message, "fields_by_name", {})
    return fields[name] if name in fields else getattr(owner, name, _ABSENT)
