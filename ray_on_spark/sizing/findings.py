"""Problems with a plan, and the Spark settings that solve them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..config.units import GIB, MIB
from ..errors import ConfigError


@dataclass(frozen=True)
class Finding:
    """One problem with a plan. A fatal one stops the start; the others become warnings."""

    problem: str
    settings: Mapping[str, int | str] = field(default_factory=dict)  # that solve it
    is_fatal: bool = False


def warnings_from(findings: Sequence[Finding]) -> list[str]:
    """Turns findings into warnings, or raises `ConfigError` if one is fatal.

    All findings that Spark settings can solve share one message, so that the user pastes one list
    of settings. A number among those settings is a minimum size in bytes.
    """
    fixable = [it for it in findings if it.settings or it.is_fatal]
    lines = list(dict.fromkeys(it.problem for it in fixable))
    settings_by_size = sorted(
        (item for it in fixable for item in it.settings.items()), key=_in_order
    )
    if settings := dict(settings_by_size):
        lines.append("Start the application with:")
        lines += (f"  --conf {key}={_as_setting(value)}" for key, value in settings.items())
    if any(it.is_fatal for it in findings):
        raise ConfigError("\n".join(lines))
    others = [it.problem for it in findings if not it.settings]
    return ["\n".join(lines), *others] if lines else others


def _in_order(settings: tuple[str, int | str]) -> tuple[str, int]:
    """Sorts the largest size of each setting last, so that it overrides the smaller ones."""
    key, value = settings
    return key, value if isinstance(value, int) else 0


def _as_setting(value: int | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value // MIB}m" if value % GIB else f"{value // GIB}g"
