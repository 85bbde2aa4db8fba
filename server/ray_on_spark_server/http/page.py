"""Renders the read-only status page."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from flask import Response, render_template

WIDTH, HEIGHT = 1000, 100  # of a chart, in SVG units
ROWS = 100  # the most that a table shows


def render(snapshot: dict[str, Any]) -> Response:
    nonce = secrets.token_urlsafe(16)
    page = render_template("status.html", **snapshot, nonce=nonce, step_line=step_line, rows=ROWS)
    return Response(
        page,
        headers={
            "Content-Security-Policy": (
                f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
                "connect-src 'self'; img-src data:"
            ),
            "Referrer-Policy": "no-referrer",  # the address holds the page's key
            "Cache-Control": "no-store",
        },
    )


def step_line(samples: Sequence[tuple[float, int]]) -> str:
    """An SVG path through (seconds ago, count) samples, oldest first, held until now."""
    span = max(samples[0][0], 1.0)
    top = max(1, *(count for _, count in samples))
    corners = [(WIDTH * (1 - ago / span), HEIGHT * (1 - count / top)) for ago, count in samples]
    steps = "".join(f"H{x:.1f}V{y:.1f}" for x, y in corners[1:])
    return f"M0,{corners[0][1]:.1f}{steps}H{WIDTH}"
