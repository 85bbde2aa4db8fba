"""Lets joblib's Ray backend and `ray.util.multiprocessing.Pool` count on workers yet to come.

Both size themselves by the CPUs that the cluster has now, and their actors ask for no CPU, so no
worker would ever be started for them. Last seen in Ray 2.61.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import SourceText
from ..ray_compat import is_connected, is_driver_of
from .patching import Patch, when_imported, wrapped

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
    """What the pools need to know of the cluster at `address`."""

    address: str

    def most_cpus(self) -> int:
        """The CPUs that the cluster has at its largest."""

    def grow_to(self, cpus: int) -> None:
        """Returns when the cluster has that many CPUs, or will get no more."""


@contextlib.contextmanager
def size_by_capacity(capacity: Capacity) -> Iterator[None]:
    joblib, pool = (functools.partial(it, capacity) for it in (_joblib_patches, _pool_patches))
    with (
        when_imported("ray.util.joblib.ray_backend", POOLS, joblib),
        when_imported("ray.util.multiprocessing.pool", POOLS, pool),
    ):
        yield


def _joblib_patches(capacity: Capacity, module: ModuleType) -> Iterator[Patch]:
    def count_from_most(
        original: Callable[..., Any],
        backend: Any,
        n_jobs: int | None = 1,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if n_jobs is not None and n_jobs < 0 and _connects_to(capacity.address):
            n_jobs = max(1, capacity.most_cpus() + 1 + n_jobs)
        return original(backend, n_jobs, *args, **kwargs)

    yield wrapped(module.RayBackend, "configure", count_from_most)
    yield wrapped(module.RayBackend, "effective_n_jobs", count_from_most)


def _pool_patches(capacity: Capacity, module: ModuleType) -> Iterator[Patch]:
    def size(
        original: Callable[..., Any],
        pool: Any,
        processes: int | None = None,
        ray_address: str | None = None,
    ) -> Any:
        is_ours = (is_connected() or not ray_address) and _connects_to(capacity.address)
        if is_ours and (processes is None or processes > 0):
            wanted = processes or capacity.most_cpus()
            if _is_plain_joblib(pool):
                pool._run_batch = _Lanes(wanted, module.PoolTaskError)
                return wanted
            capacity.grow_to(wanted)
        return original(pool, processes, ray_address)

    def start(original: Callable[..., None], pool: Any, processes: int) -> None:
        if isinstance(pool._run_batch, _Lanes):
            pool._actor_pool = []
            pool._next_actor_index = itertools.cycle(range(processes)).__next__
        else:
            original(pool, processes)

    def terminate(original: Callable[..., None], pool: Any) -> None:
        original(pool)
        if isinstance(pool._run_batch, _Lanes):
            pool._run_batch.cancel()

    yield wrapped(module.Pool, "_init_ray", size)
    yield wrapped(module.Pool, "_start_actor_pool", start)
    yield wrapped(module.Pool, "terminate", terminate)


def _connects_to(address: str) -> bool:
    """Connects to Ray if need be, as the pools would, and tells whether it is that cluster."""
    import ray

    if not is_connected():
        ray.init()
    return is_driver_of(address)


def _is_plain_joblib(pool: Any) -> bool:
    """Such a pool keeps no state in its processes, so tasks can do the work of its actors."""
    joblibs = getattr(sys.modules.get("joblib.pool"), "PicklingPool", ())
    return isinstance(pool, joblibs) and not (pool._ray_remote_args or pool._initializer)


class _Lanes:
    """Runs a pool's batches as Ray tasks of one CPU. It replaces the pool's `_run_batch`.

    A lane stands for one of the pool's actors: its tasks run one after another, because each takes
    a marker from the one before. Unlike actors, tasks start on the first worker, spread to each
    new one, and leave Spark its share of the slots.
    """

    def __init__(self, count: int, failure: type[Exception]) -> None:
        import ray

        def joblib_batch(function: Any, calls: list[Any], _marker: None) -> tuple[list[Any], None]:
            def outcome(args: Any, kwargs: Any) -> Any:
                try:
                    return function(*(args or ()), **(kwargs or {}))
                except Exception as error:
                    return failure(error)

            return [outcome(*it) for it in calls], None

        self._task = ray.remote(num_returns=2)(joblib_batch)
        self._markers: list[list[Any]] = [[] for _ in range(count)]

    def __call__(self, lane: int, function: Any, calls: list[Any]) -> Any:
        markers = self._markers[lane]
        outcomes, marker = self._task.remote(function, calls, markers[-1] if markers else None)
        markers.append(marker)
        return outcomes

    def cancel(self) -> None:
        import ray

        if (markers := list(itertools.chain(*self._markers))) and is_connected():
            for marker in ray.wait(markers, num_returns=len(markers), timeout=0, fetch_local=False)[
                1
            ]:
                ray.cancel(marker, force=True)
