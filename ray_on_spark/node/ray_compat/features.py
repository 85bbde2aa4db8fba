"""What follows when an interface is gone: a needed one is an error, an optional one a warning."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ..host import ray_version
from .installation import UnsupportedRay, advice
from .interfaces import Interface, faults


def require(interfaces: Iterable[Interface]) -> None:
    if found := faults(interfaces):
        raise UnsupportedRay(*found)


class OptionalFeature:
    """Something that only makes us faster or clearer. Without it, Ray goes its ordinary way."""

    def __init__(self, benefit: str, *interfaces: Interface) -> None:
        self.benefit = benefit
        self.interfaces = interfaces
        self.surprise: str | None = None

    def is_available(self) -> bool:
        with self.attempt():
            return not any(it.fault() for it in self.interfaces)
        return False

    def loss(self) -> str | None:
        """A release that never had the interface has lost nothing."""
        found = []
        with self.attempt():
            found = faults(self.interfaces)
        cause = found[0] if found else self.surprise
        return cause and f"{self.benefit} ({cause})"

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Leaves the block if Ray has changed in a way that no check foresaw."""
        try:
            yield
        except Exception as error:
            self.surprise = " ".join(f"{type(error).__name__}: {error}".split())


def warning_about(extras: Iterable[OptionalFeature]) -> str | None:
    """One line for all that are lost."""
    if losses := [loss for it in extras if (loss := it.loss())]:
        return (
            f"Ray {ray_version()} has changed, so the cluster works without: "
            f"{'; '.join(losses)}. {advice()}"
        )
    return None
