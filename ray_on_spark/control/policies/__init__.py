"""The policies: pure functions from one cluster state to actions.

None reads a clock, takes a lock or calls an engine. Each says what should happen given how things
are, so one that is carried out late, twice or never is simply decided again.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from ..actions import Action
from ..state import ClusterState, Phase
from . import admission, claims, closing, deadlines, failures, notices, removals, resizing, sharing

# In the order in which they are carried out. A node that is stopped is not also submitted.
WHILE_CLOSING = (
    failures.explain_removals,
    failures.diagnose_failures,
    deadlines.end_stopping_nodes,
)
WHILE_OPEN = (
    resizing.publish_bounds,
    resizing.apply_resizes,
    deadlines.fail_silent_nodes,
    deadlines.fail_slow_boots,
    deadlines.fail_nodes_that_ray_lost,
    deadlines.fail_tasks_that_never_come,
    deadlines.repeat_drains,
    removals.drain_workers_of_leaving_executors,
    removals.cancel_unwanted_nodes,
    removals.remove_idle_nodes,
    removals.remove_idle_parked_nodes,
    claims.end_old_jobs,
    claims.replace_stranded_workers,
    sharing.share_slots,
    sharing.lend_slots,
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
    """Each policy runs inside `guard`. One that raises there has decided nothing."""
    decided: list[Action] = []
    for policy in WHILE_CLOSING if cluster.phase is Phase.CLOSING else WHILE_OPEN:
        with guard():
            decided += list(policy(cluster))
    return decided
