"""The head's count of what runs on workers. It is taken only when someone wants to see it."""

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
        self._names: dict[bytes, str | None] = {}  # of those that the last census met

    def take(self, ray_node_ids: list[str], our_resource: str) -> dict[str, dict[str, Any]]:
        """By Ray's id of each node that answers in time. A task with `our_resource` is ours."""
        found = self._ask_raylets(ray_node_ids)
        names = self._names = self._name(found.values())
        return {node: _tally(it, names, our_resource) for node, it in found.items()}

    def _ask_raylets(self, ray_node_ids: list[str]) -> dict[str, Workload]:
        """One that still owes an answer is neither asked again nor waited for."""
        owing = {node: it for node, it in self._unanswered.items() if not it.done()}
        calls = {}
        for node in ray_node_ids:
            if node not in owing:
                with contextlib.suppress(KeyError):  # the GCS does not know it
                    calls[node] = self._callers.submit(self._workload_of, self._address_of(node))
        done, late = wait(calls.values(), SECONDS_FOR_RAYLETS)
        self._unanswered = owing | {
            n: it for n, it in calls.items() if it in late and not it.cancel()
        }
        return {n: it.result() for n, it in calls.items() if it in done and not it.exception()}

    def _name(self, everyone: Iterable[Workload]) -> dict[bytes, str | None]:
        """What this census has no time for is left to the next."""
        lookups: dict[bytes, Callable[[bytes], str | None]] = {}
        for it in everyone:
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
