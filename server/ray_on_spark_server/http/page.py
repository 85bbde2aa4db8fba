"""The read-only status page."""

from __future__ import annotations

import secrets
from typing import Any

from flask import Response, render_template

from .chart import step_line

ROWS = 100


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
