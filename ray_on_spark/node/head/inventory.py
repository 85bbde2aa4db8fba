"""The inventory of what runs on each worker, from which the status says why a worker stays."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from ..ray_compat.raylet import Directory, Workload

NAMES_PER_WORKER = 5  # of classes, and of placement groups
LONGEST_NAME = 80
NEW_NAMES_PER_INVENTORY = 500
SECONDS_FOR_RAYLETS = 1.0
_SECONDS_FOR_NAMES = 0.5
_RAYLETS_AT_ONCE = 16


class Inventory:
    """Counts actors, placement groups and tasks. It runs only when someone asks for the status.

    It never waits long: a raylet that is slow is left out, and an actor whose class has not been
    looked up yet is counted among the "other" actors.
    """

    def __init__(
        self,
        address_of: Callable[[str], str],
        workload_of: Callable[[str], Workload],
        directory: Directory,
    ) -> None:
        self._address_of = address_of
        self._workload_of = workload_of
        self._directory = directory
        self._callers = ThreadPoolExecutor(_RAYLETS_AT_ONCE)
        self._unanswered: dict[str, Future[Workload]] = {}
        self._names: dict[bytes, str | None] = {}  # by id, for what the last inventory found

    def take(self, ray_node_ids: list[str], our_resource: str) -> dict[str, dict[str, Any]]:
        """Returns the counts by Ray's node id.

        A task that uses `our_resource` belongs to this package's data transfers, not to the user.
        """
        found = self._ask_raylets(ray_node_ids)
        names = self._names = self._look_up_names(found.values())
        return {node: _tally(it, names, our_resource) for node, it in found.items()}

    def _ask_raylets(self, ray_node_ids: list[str]) -> dict[str, Workload]:
        """A raylet that has not answered an earlier call is neither asked again nor waited for."""
        overdue = {node: it for node, it in self._unanswered.items() if not it.done()}
        calls = {}
        for node in ray_node_ids:
            if node not in overdue:
                with contextlib.suppress(KeyError):  # the GCS does not know it
                    calls[node] = self._callers.submit(self._workload_of, self._address_of(node))
        done, late = wait(calls.values(), SECONDS_FOR_RAYLETS)
        self._unanswered = overdue | {
            n: it for n, it in calls.items() if it in late and not it.cancel()
        }
        return {n: it.result() for n, it in calls.items() if it in done and not it.exception()}

    def _look_up_names(self, workloads: Iterable[Workload]) -> dict[bytes, str | None]:
        """Looks up a limited number of new names. The next inventory continues with the rest."""
        lookups: dict[bytes, Callable[[bytes], str | None]] = {}
        for it in workloads:
            lookups |= dict.fromkeys(it.group_ids, self._directory.name_of)
            lookups |= dict.fromkeys(it.actor_ids, self._directory.class_of)
        names = {key: name for key, name in self._names.items() if key in lookups}
        deadline = time.monotonic() + _SECONDS_FOR_NAMES
        for key in [it for it in lookups if it not in names][:NEW_NAMES_PER_INVENTORY]:
            if time.monotonic() > deadline:
                break
            with contextlib.suppress(Exception):  # it is still counted
                names[key] = _shortened(lookups[key](key))
        return names


def _shortened(name: str | None) -> str | None:
    return f"{name[: LONGEST_NAME - 3]}..." if name and len(name) > LONGEST_NAME else name


def _tally(found: Workload, names: dict[bytes, str | None], our_resource: str) -> dict[str, Any]:
    classes = [names.get(it, "") for it in found.actor_ids]
    actors = dict(Counter(sorted(filter(None, classes))).most_common(NAMES_PER_WORKER))
    groups = sorted(filter(None, map(names.get, found.group_ids)))[:NAMES_PER_WORKER]
    our_actors, our_tasks = classes.count(None), sum(our_resource in it for it in found.tasks)
    return {
        "actors": actors,
        "other_actors": len(classes) - our_actors - sum(actors.values()),
        "placement_groups": groups,
        "other_placement_groups": len(found.group_ids) - len(groups),
        "tasks": len(found.tasks) - our_tasks,
        "data_helpers": our_actors + our_tasks,
    }
