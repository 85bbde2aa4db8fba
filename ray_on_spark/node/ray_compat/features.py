"""What happens when Ray lacks an interface: an error if it is needed, or else a warning."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ..host import ray_version
from .installation import UnsupportedRay, advice
from .interfaces import Interface, faults


def require(interfaces: Iterable[Interface]) -> None:
    """Raises UnsupportedRay if any of these interfaces is missing or has changed."""
    if found := faults(interfaces):
        raise UnsupportedRay(*found)


class OptionalFeature:
    """A feature that uses private interfaces of Ray, and that a cluster can work without.

    `benefit` completes the sentence "The cluster works without ...". Check `is_available` before
    using the interfaces, and use them inside `attempt`.
    """

    def __init__(self, benefit: str, *interfaces: Interface) -> None:
        self.benefit = benefit
        self.interfaces = interfaces
        self._error: str | None = None

    def is_available(self) -> bool:
        with self.attempt():
            return not any(it.fault() for it in self.interfaces)
        return False

    def loss(self) -> str | None:
        """The benefit and why it is lost, or None.

        An interface that the installed release is too old to have is not a loss.
        """
        found = []
        with self.attempt():
            found = faults(self.interfaces)
        cause = found[0] if found else self._error
        return cause and f"{self.benefit} ({cause})"

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Catches an error from an unforeseen change in Ray, and records it for `loss`."""
        try:
            yield
        except Exception as error:
            self._error = " ".join(f"{type(error).__name__}: {error}".split())


def warning_about(features: Iterable[OptionalFeature]) -> str | None:
    """One line that names all the lost features, or None."""
    if losses := [loss for it in features if (loss := it.loss())]:
        return (
            f"Ray {ray_version()} has changed, so the cluster works without: "
            f"{'; '.join(losses)}. {advice()}"
        )
    return None
