"""Changes another package's attribute for a while, on a node or in the driver."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

_MISSING = object()

# Patches that ended beneath a later one, each with what it had replaced. Two clusters can overlap
# and end in either order, and the one that ends last must still restore the original.
_ended: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute, and restores it unless someone else has set it since."""
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        while before in _ended:
            before = _ended[before]
        if vars(owner).get(name) is not value:
            _ended[value] = before
        elif before is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, before)
