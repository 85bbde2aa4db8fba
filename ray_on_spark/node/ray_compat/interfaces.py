"""Ways to name a private interface of Ray's, each able to tell whether the installed Ray has it."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .installation import NEWEST_TESTED, OLDEST_TESTED, ray_folder, release

_ABSENT = object()


@dataclass(frozen=True)
class Name:
    """Something in a module, as `module:name.name`. It may lead through a message's fields."""

    path: str
    call: tuple[int | str, ...] = ()  # ours: how many positional arguments, then the keywords
    parameters: tuple[str, ...] = ()  # those that we read of Ray's own calls
    of: Any = None  # an instance, in which to look up the last name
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
    """What a class's instances have under one of `names`, checked before there is an instance."""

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
    """Words in Ray's source, for a script or for a module that is too slow to import."""

    files: str  # a pattern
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
    """For what Ray has renamed."""

    older: Name | SourceText
    newer: Name | SourceText
    since: tuple[int, ...] = ()

    def fault(self) -> str | None:
        return self.older.fault() and self.newer.fault()


@dataclass(frozen=True)
class Behaviour:
    """What no name shows and is not safe to try, so it is relied on only where it was tested."""

    what: str
    since: tuple[int, ...] = ()

    def fault(self) -> str | None:
        is_tested = OLDEST_TESTED <= release() <= NEWEST_TESTED
        return None if is_tested else f"{self.what} is not tested on this release"


Interface = Name | Attribute | SourceText | Either | Behaviour


def faults(interfaces: Iterable[Interface]) -> list[str]:
    """Of those that this release should have."""
    return [fault for it in interfaces if release() >= it.since and (fault := it.fault())]


def _member(owner: Any, name: str) -> Any:
    if inspect.isclass(owner):
        message = getattr(owner, "DESCRIPTOR", None)
    else:  # the class is asked, since some of Ray's objects raise at any unknown name
        message = owner.message_type if hasattr(type(owner), "message_type") else None
    fields = getattr(message, "fields_by_name", {})
    return fields[name] if name in fields else getattr(owner, name, _ABSENT)
