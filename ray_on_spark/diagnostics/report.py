"""What the doctor found."""

from __future__ import annotations

import html
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from ..config.units import counted
from ..console.text import printable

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
