"""What to change in a group whose workers mostly held their slots for nothing."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto

from ..sizing.plan import GroupPlan
from .usage import GroupUsage, format_span

_SECONDS_WORTH_ADVICE = 60.0  # of the cluster's life, and of its workers' time lost
_SHORT_IDLE_TIMEOUT = 10.0  # a shorter one saves less than the next launch costs
_SHARE_WORTH_NAMING = 0.25


class Slack(Enum):
    """What kept a worker that had none of its CPUs or GPUs reserved."""

    MINIMUM = auto()
    REQUEST = auto()
    TIMER = auto()
    HOLDINGS = auto()  # with this one alone, it was not idle


def advice_for(
    usage: GroupUsage, slack: Mapping[Slack, float], group: GroupPlan, lived: float, is_alone: bool
) -> str | None:
    """`slack` is in seconds, and `group` has the settings that the cluster started with."""
    held, lost = usage.worker_seconds - usage.parked_seconds, sum(slack.values())
    if min(lived, lost) < _SECONDS_WORTH_ADVICE or lost <= held / 2:
        return None
    causes = {cause for cause, seconds in slack.items() if seconds >= lost * _SHARE_WORTH_NAMING}
    if causes & {Slack.MINIMUM, Slack.REQUEST} and group.idle_timeout > lived / 2:
        causes.add(Slack.TIMER)  # which would keep them in the floor's place
    if group.idle_timeout <= _SHORT_IDLE_TIMEOUT:
        causes.discard(Slack.TIMER)
    if not causes:
        return None
    who = "Workers" if is_alone else f"Workers of group {usage.name!r}"
    cures = " ".join(_cure(cause, group) for cause in Slack if cause in causes)
    return f"{who} had no CPU or GPU in use for {lost / held:.0%} of the time held. {cures}"


def _cure(cause: Slack, group: GroupPlan) -> str:
    match cause:
        case Slack.MINIMUM if group.min_workers:
            return "Pass min_workers=0 to let idle ones go."
        case Slack.MINIMUM:
            return "Call cluster.adapt(minimum=0) after a resize, to let idle ones go."
        case Slack.REQUEST:
            return "Call request_resources(bundles=[]) once the work is done."
        case Slack.TIMER:
            return f"Pass a shorter idle_timeout= than {format_span(group.idle_timeout)}."
        case Slack.HOLDINGS:
            return "Drop the objects and actors that you no longer need: the status names them."
