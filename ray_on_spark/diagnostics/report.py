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
    """One thing that the doctor tried. "warning" means that it works, with a loss."""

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
    """What `doctor` returns. It holds no secret, so it can be pasted into a bug report."""

    checks: tuple[DoctorCheck, ...]
    events: tuple[str, ...]

    @property
    def ok(self) -> bool:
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
