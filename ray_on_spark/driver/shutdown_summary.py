"""A cluster's last words, once its workers have gone: what it cost, and why it ended."""

from __future__ import annotations

import logging

from ..console.progress import Progress
from ..reporting.events import EventLog
from ..reporting.meter import Meter
from ..reporting.reporter import Reporter
from ..reporting.usage import on_one_line
from .cluster_spec import Blueprint
from .lifetime import DID_NOT_START, Lifetime

_log = logging.getLogger("ray_on_spark")


def tell_closing(
    blueprint: Blueprint, lifetime: Lifetime, events: EventLog, reporter: Reporter, meter: Meter
) -> None:
    reporter.flush()
    meter.stop()
    if lifetime.why_closed != DID_NOT_START:
        usage = meter.usage(lifetime.state, blueprint.mode.reword)
        line = on_one_line(usage)
        events.record("usage", line, **usage.to_dict())
        if not _log.isEnabledFor(logging.INFO):  # or it would be shown twice
            Progress(blueprint.config.progress).say(line)
    kind = "cluster_failed" if lifetime.failed else "closed"
    events.record(kind, f"Ray cluster {blueprint.settings.name} has ended. {lifetime.why_closed}")
