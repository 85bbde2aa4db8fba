"""The policies: pure functions from one `ClusterState` to actions.

No policy reads a clock, takes a lock or calls Spark or Ray. Each says what should happen given
how things are now, so an action that is carried out late, twice or never is simply decided again.

`needs` and `shares` hold no policy. They compute what several policies use. `oversubscription` is
part of the policy in `sharing`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ..actions import Action
from ..state import ClusterState, Phase
from . import (
    admission,
    claims,
    closing,
    deadlines,
    failures,
    lending,
    notices,
    removals,
    resizing,
    sharing,
)

# Actions are carried out in this order, so a node that is stopped is not also submitted.
WHILE_CLOSING = (
    failures.explain_removals,
    failures.diagnose_failures,
    deadlines.end_stopping_nodes,
)
WHILE_OPEN = (
    resizing.publish_bounds,
    resizing.apply_resizes,
    resizing.apply_reserve,
    deadlines.fail_silent_nodes,
    deadlines.fail_slow_boots,
    deadlines.fail_nodes_that_ray_lost,
    deadlines.fail_tasks_that_never_come,
    deadlines.repeat_drains,
    removals.drain_decommissioned_workers,
    removals.cancel_unwanted_nodes,
    removals.remove_idle_nodes,
    removals.remove_idle_parked_nodes,
    claims.cancel_outdated_jobs,
    claims.replace_stranded_workers,
    sharing.share_slots,
    lending.lend_slots,
    notices.warn_of_kept_slots,
    notices.warn_of_starved_tasks,
    admission.submit_held_nodes,
    admission.make_room_for_own_executors,
    admission.ask_for_executors,
    closing.close_if_it_cannot_go_on,
    closing.close_if_unused,
    *WHILE_CLOSING,
)


def decide(
    cluster: ClusterState, guard: Callable[[], AbstractContextManager[None]] = nullcontext
) -> list[Action]:
    """Each policy runs inside `guard`. If one raises there, none of its actions is returned."""
    decided: list[Action] = []
    for policy in WHILE_CLOSING if cluster.phase is Phase.CLOSING else WHILE_OPEN:
        with guard():
            decided += list(policy(cluster))
    return decided
