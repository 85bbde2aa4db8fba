"""Lays out the status page's chart of a count over time."""

from __future__ import annotations

from collections.abc import Sequence

WIDTH, HEIGHT = 1000, 100


def step_line(samples: Sequence[tuple[float, int]]) -> str:
    """An SVG path through (seconds ago, count) samples, oldest first, held until now."""
    span = max(samples[0][0], 1.0)
    top = max(1, *(count for _, count in samples))
    corners = [(WIDTH * (1 - ago / span), HEIGHT * (1 - count / top)) for ago, count in samples]
    steps = "".join(f"H{x:.1f}V{y:.1f}" for x, y in corners[1:])
    return f"M0,{corners[0][1]:.1f}{steps}H{WIDTH}"
