"""What the doctor found.

Takes secrets out of the report, which quotes errors and logs that others wrote.
"""

from __future__ import annotations

import contextlib
import html
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from ..config.units import counted
from ..console.text import printable

HIDDEN = "<hidden>"
# A shorter value, such as "1", cannot be told from the report's own words.
_SHORTEST = 4
_SECRET_NAME = re.compile(r"(?i)token|secret|passw|credential|(?<![a-z])(access|api)?key(?![a-z])")
# For secrets whose values are not known, such as those of a cluster that did not start.
_PATTERNS = (
    re.compile(r"(?s)-----BEGIN [A-Z ]+-----.*?(-----END [A-Z ]+-----|\Z)"),
    re.compile(r"(?<=Bearer )[^\s'\"<]+"),
    re.compile(r"(?i)(?:(?<=key=)|(?<=token=)|(?<=secret=)|(?<=password=))[^\s'\"&;,<]+"),
    re.compile(r"(?<=://)[^\s/@:]+:[^\s/@]+(?=@)"),
    # The two forms of our own secrets. A long name of a host or a setting has neither.
    re.compile(r"[0-9a-f]{32,}"),
    re.compile(r"(?<![\w-])(?=[\w-]*\d)(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{43,}"),
)


class Redactor:
    def __init__(self) -> None:
        self._values: set[str] = set()

    def add(self, values: Iterable[str]) -> None:
        for value in values:
            for part in {value, *map(str.strip, value.splitlines())}:
                if len(part) >= _SHORTEST and part.lower() not in ("true", "false"):
                    self._values |= {part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(part)}

    def add_by_name(self, settings: Mapping[str, str]) -> None:
        """The values of those variables or Spark settings whose names suggest a secret."""
        self.add(value for name, value in settings.items() if _SECRET_NAME.search(name))

    def add_this_process(self) -> None:
        """Its variables, and Ray's token wherever Ray would look for it."""
        self.add_by_name(os.environ)
        for path in filter(None, (os.environ.get("RAY_AUTH_TOKEN_PATH"), "~/.ray/auth_token")):
            self.add_file(Path(os.path.expanduser(path)))

    def add_file(self, path: Path) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.add([path.read_text(encoding="utf-8")])

    def __call__(self, text: str) -> str:
        if self._values:
            longest_first = sorted(self._values, key=len, reverse=True)
            text = re.sub("|".join(map(re.escape, longest_first)), HIDDEN, text)
        for pattern in _PATTERNS:
            text = pattern.sub(HIDDEN, text)
        return text


Outcome = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    """What a step returns. Its texts may still have secrets in them."""

    outcome: Outcome
    detail: str
    fix: str = ""


@dataclass(frozen=True)
class DoctorCheck:
    """The result of one of the doctor's checks.

    Attributes:
        name: The name of the check.
        outcome: "ok", "warning", "failed" or "skipped". A warning means that the feature works with
            some loss, or that the doctor could not observe it.
        detail: What the check found.
        fix: What to change, if `detail` does not already say so.
        seconds: How long the check took.
    """

    name: str
    outcome: Outcome
    detail: str
    fix: str
    seconds: float

    def __str__(self) -> str:
        label = "FAILED" if self.outcome == "failed" else self.outcome
        took = f" ({self.seconds:.0f} s)" if self.seconds >= 1 else ""
        lines = [*self.detail.splitlines(), *([f"To change: {self.fix}"] if self.fix else [])]
        return printable(
            "\n".join([f"{label:<8} {self.name}{took}", *(f"{'':<11}{it}" for it in lines)])
        )


@dataclass(frozen=True, repr=False)
class DoctorReport:
    """What `doctor` found. Print it, or let a notebook display it.

    It contains no secrets, so you can paste it into a bug report.

    Attributes:
        checks: The checks, in the order in which they ran.
        events: The last 20 events of the doctor's cluster, as text. They are printed only if a
            check failed.
    """

    checks: tuple[DoctorCheck, ...]
    events: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """True if no check failed."""
        return all(it.outcome != "failed" for it in self.checks)

    def __str__(self) -> str:
        lines = [str(it) for it in self.checks]
        if self.events and not self.ok:
            lines += ["", "The cluster's last events:", *(f"  {it}" for it in self.events)]
        return "\n".join([*lines, "", self._summary()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        # The same text, so that what is copied from a notebook keeps its layout.
        return f'<pre style="white-space:pre-wrap">{html.escape(str(self))}</pre>'

    def _summary(self) -> str:
        counts = Counter(it.outcome for it in self.checks)
        failed = ", ".join(it.name for it in self.checks if it.outcome == "failed")
        return (
            f"{f'Failed: {failed}' if failed else 'Nothing failed'}. {counts['ok']} ok, "
            f"{counted(counts['warning'], 'warning')}, {counts['skipped']} skipped."
        )
