"""Lets joblib's Ray backend and `ray.util.multiprocessing.Pool` count on workers yet to come.

Both size themselves by the CPUs that the cluster has now, and their actors ask for none, so no
worker would ever be started for them.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import SourceText
from ...node.ray_compat.patching import replaced
from .library_patch import LibraryPatch
from .state import is_connected, is_driver_of

POOLS = OptionalFeature(
    "joblib and multiprocessing pools that start the workers they need",
    SourceText("util/joblib/ray_backend.py", ("def configure(", "def effective_n_jobs(")),
    SourceText(
        "util/multiprocessing/pool.py",
        (
            "def _init_ray(self, processes=None, ray_address=None)",
            "def _start_actor_pool(self, processes)",
            "def _run_batch(self, actor_index, func, batch)",
            "self._next_actor_index()",
            "self._ray_remote_args",
            "self._initializer",
            "class PoolTaskError(",
        ),
    ),
)


class Capacity(Protocol):
    address: str

    def most_cpus(self) -> int: ...

    def gather(self, cpus: int) -> None:
        """Returns when the cluster has so many, or will get no more."""


def pools_sized_by(capacity: Capacity) -> contextlib.AbstractContextManager[None]:
    return _PATCH.applied_for(capacity)


def _capacity() -> Capacity | None:
    """Of the cluster that this process is connected to, as Ray's pools would connect it."""
    import ray

    if (capacity := _PATCH.newest()) and not is_connected():
        ray.init()
    return capacity if capacity and is_driver_of(capacity.address) else None


def _patch_joblib(module: ModuleType, undoing: contextlib.ExitStack) -> None:
    def counting_from_most(usual: Callable[..., Any]) -> Callable[..., Any]:
        def method(backend: Any, n_jobs: int | None = 1, *others: Any, **options: Any) -> Any:
            if n_jobs is not None and n_jobs < 0 and (capacity := _capacity()):
                n_jobs = max(1, capacity.most_cpus() + 1 + n_jobs)
            return usual(backend, n_jobs, *others, **options)

        return method

    for name in ("configure", "effective_n_jobs"):
        method = counting_from_most(getattr(module.RayBackend, name))
        undoing.enter_context(replaced(module.RayBackend, name, method))


def _patch_pool(module: ModuleType, undoing: contextlib.ExitStack) -> None:
    pool_class = module.Pool
    usual_size, usual_start, usual_end = (
        pool_class._init_ray,
        pool_class._start_actor_pool,
        pool_class.terminate,
    )

    def size(pool: Any, processes: int | None = None, ray_address: str | None = None) -> Any:
        capacity = _capacity() if is_connected() or not ray_address else None
        if capacity and (processes is None or processes > 0):
            wanted = processes or capacity.most_cpus()
            if _is_plain_joblib(pool):
                pool._run_batch = _Lanes(wanted, module.PoolTaskError)
                return wanted
            capacity.gather(wanted)
        return usual_size(pool, processes, ray_address)

    def start(pool: Any, processes: int) -> None:
        if isinstance(pool._run_batch, _Lanes):
            pool._actor_pool = []
            pool._next_actor_index = itertools.cycle(range(processes)).__next__
        else:
            usual_start(pool, processes)

    def end(pool: Any) -> None:
        usual_end(pool)
        if isinstance(pool._run_batch, _Lanes):
            pool._run_batch.cancel()

    for name, method in (("_init_ray", size), ("_start_actor_pool", start), ("terminate", end)):
        undoing.enter_context(replaced(pool_class, name, method))


def _is_plain_joblib(pool: Any) -> bool:
    """Such a pool promises nothing of its processes, so it needs no actors."""
    joblibs = getattr(sys.modules.get("joblib.pool"), "PicklingPool", ())
    return isinstance(pool, joblibs) and not (pool._ray_remote_args or pool._initializer)


class _Lanes:
    """Tasks of one CPU in place of a pool's actors. Those of one lane run in turn.

    They begin on the first worker, spread to each new one, and leave Spark its share.
    """

    def __init__(self, count: int, failure: type[Exception]) -> None:
        import ray

        def joblib_batch(function: Any, calls: list[Any], _turn: None) -> tuple[list[Any], None]:
            def outcome(args: Any, kwargs: Any) -> Any:
                try:
                    return function(*(args or ()), **(kwargs or {}))
                except Exception as error:
                    return failure(error)

            return [outcome(*it) for it in calls], None

        self._task = ray.remote(num_returns=2)(joblib_batch)
        self._turns: list[list[Any]] = [[] for _ in range(count)]

    def __call__(self, lane: int, function: Any, calls: list[Any]) -> Any:
        turns = self._turns[lane]
        outcomes, turn = self._task.remote(function, calls, turns[-1] if turns else None)
        turns.append(turn)
        return outcomes

    def cancel(self) -> None:
        import ray

        if (turns := list(itertools.chain(*self._turns))) and is_connected():
            for turn in ray.wait(turns, num_returns=len(turns), timeout=0, fetch_local=False)[1]:
                ray.cancel(turn, force=True)


_PATCH: LibraryPatch[Capacity] = LibraryPatch(
    POOLS,
    {"ray.util.joblib.ray_backend": _patch_joblib, "ray.util.multiprocessing.pool": _patch_pool},
)
