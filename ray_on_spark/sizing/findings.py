"""What is wrong with a plan, and the Spark settings that cure it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..config.units import GIB, MIB
from ..errors import ConfigError


@dataclass(frozen=True)
class Finding:
    problem: str
    settings: Mapping[str, int | str] = field(default_factory=dict)  # a number is a least size
    is_fatal: bool = False


def warnings_from(findings: Sequence[Finding]) -> list[str]:
    """Raises for a fatal one. All that settings cure is told as one, so that one paste will do."""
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
    """The largest of a setting's sizes comes last, and so stands."""
    key, value = settings
    return key, value if isinstance(value, int) else 0


def _as_setting(value: int | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value // MIB}m" if value % GIB else f"{value // GIB}g"
