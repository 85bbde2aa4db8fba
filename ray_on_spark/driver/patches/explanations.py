"""Adds the cause to Ray's errors about dead nodes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import Name
from ...node.ray_compat.patching import replaced
from .state import is_connected, is_driver_of

EXPLANATIONS = OptionalFeature(
    "the cause in Ray's errors about dead nodes",
    Name("ray.exceptions:LocalRayletDiedError"),
    Name("ray.exceptions:NodeDiedError"),
)
_explanation = contextlib.ExitStack()


def explain_raylet_death(address: str, cause: Callable[[], str]) -> None:
    """Ray fails waiting tasks the moment that the head's raylet goes, and says only that."""
    stop_explaining()
    if not EXPLANATIONS.is_available():
        return
    error = sys.modules["ray.exceptions"].LocalRayletDiedError
    say = error.__str__

    def explained(it: Exception) -> str:
        is_anothers = is_connected() and not is_driver_of(address)
        return f"{say(it)} {'' if is_anothers else cause()}".strip()

    _explanation.enter_context(replaced(error, "__str__", explained))


def explain_node_death(cause: Callable[[str], str]) -> None:
    """Ray says only that a task's node is dead. `cause` takes that text, with the node's id."""
    if not EXPLANATIONS.is_available():
        return
    error = sys.modules["ray.exceptions"].NodeDiedError
    say = error.__str__
    explained = replaced(error, "__str__", lambda it: f"{say(it)}\n{cause(say(it))}".strip())
    _explanation.enter_context(explained)


def stop_explaining() -> None:
    _explanation.close()
