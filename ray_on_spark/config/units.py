"""Sizes and durations as people and Spark write them."""

from __future__ import annotations

import re
from fractions import Fraction
from numbers import Integral, Real

MIB = 1 << 20
GIB = 1 << 30

_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?)\s*([a-z]*)\s*", re.IGNORECASE)
_BYTES = {"b": 1} | {
    letter + ending: 1024 ** (power + 1)
    for power, letter in enumerate("kmgtp")
    for ending in ("", "b", "i", "ib")
}
_SECONDS = {
    spelling: seconds
    for spellings, seconds in (
        ("us", Fraction(1, 1_000_000)),
        ("ms", Fraction(1, 1000)),
        ("s sec secs second seconds", Fraction(1)),
        ("m min mins minute minutes", Fraction(60)),
        ("h hour hours", Fraction(3600)),
        ("d day days", Fraction(86400)),
    )
    for spelling in spellings.split()
}


def parse_size(value: object, bare_unit: str = "b") -> int:
    """Bytes. As in Spark, `4g` and `4GB` both mean 4 GiB."""
    number, unit = _split(value)
    if number is None or (unit or bare_unit) not in _BYTES:
        raise ValueError(f"{value!r} is not a size. Give bytes, or text such as '512m' or '4g'")
    return int(number * _BYTES[unit or bare_unit])


def parse_duration(value: object) -> float:
    number, unit = _split(value)
    if number is None or (unit or "s") not in _SECONDS:
        raise ValueError(
            f"{value!r} is not a duration. Give seconds, or text such as '30s' or '5m'"
        )
    return float(number * _SECONDS[unit or "s"])


def format_size(size: float) -> str:
    for unit, factor in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", 1 << 10)):
        if size >= factor:
            return f"{round(size / factor, 1):g} {unit}"
    return f"{size:g} B"


def counted(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def _split(value: object) -> tuple[Fraction | None, str]:
    if isinstance(value, str):
        if match := _QUANTITY.fullmatch(value):
            return Fraction(match[1]), match[2].lower()
    elif isinstance(value, Real) and not isinstance(value, bool):  # NumPy's numbers too
        number = int(value) if isinstance(value, Integral) else float(value)
        if 0 <= number < 1e20:
            return Fraction(number), ""
    return None, ""
