"""What one node asks for in memory, and the rules that apply with or without a container."""

from __future__ import annotations

from dataclasses import dataclass

from ..config.model import SMALLEST_OBJECT_STORE
from ..config.units import GIB, MIB, format_size

OBJECT_STORE_SHARE = 0.3  # Ray's own default
USEFUL_MEMORY = GIB // 2  # about what a Python process takes that loads a few libraries
USEFUL_STORE = 300 * MIB  # two of Ray Data's blocks
_LARGEST_STORE_ON_MACOS = 2 * GIB  # Ray's own limit, since a larger one is slow there
_LEAST_TASK_MEMORY = 64 * MIB
_IDLE_HEAD_MEMORY = GIB  # for a head that runs no tasks, and for its object store


@dataclass(frozen=True)
class MemoryRequest:
    """One node's size as the user gave it. Sizes are in bytes."""

    who: str  # the subject of a message, such as "The head"
    cpus: int
    gpus: int
    memory: int | None  # None if the user gave no size
    store: int | None
    share: float = 1.0  # the fraction of its executor that this node has
    is_on_macos: bool = False

    @property
    def given(self) -> int:
        return (self.memory or 0) + (self.store or 0)

    @property
    def runs_tasks(self) -> bool:
        return bool(self.cpus or self.gpus)

    def task_memory(self, left: float) -> int:
        """What the user gave, or else what is `left` beside the store."""
        memory = max(_LEAST_TASK_MEMORY, whole_mib(left))
        return self.memory or (memory if self.runs_tasks else min(memory, _IDLE_HEAD_MEMORY))

    def largest_store(self, shared_memory: float) -> float:
        """The upper bound for a store whose size the user did not give.

        A store should fit in /dev/shm. But where that is tiny, as in many containers, a useful
        store on disk is better.
        """
        most = shared_memory if shared_memory >= USEFUL_STORE else float("inf")
        if self.is_on_macos:
            most = min(most, _LARGEST_STORE_ON_MACOS)
        return most if self.runs_tasks else min(most, _IDLE_HEAD_MEMORY)


def goes_to_disk(request: MemoryRequest, store: int, its_part: float, shared_memory: float) -> bool:
    """Whether a store must go on disk, where `its_part` is this node's share of /dev/shm.

    Ray checks each store against /dev/shm alone, so the stores of several nodes could overfill it.
    """
    return store > (shared_memory if request.store else its_part)


def small_size_warning(request: MemoryRequest, memory: int, store: int) -> str | None:
    """The warning for a worker that fits, but that the user's sizes make too small to be useful."""
    if memory < USEFUL_MEMORY:
        return too_little_memory(
            request, memory, "Raise memory=" if request.memory else "Lower object_store_memory="
        )
    if request.memory and not request.store and store == SMALLEST_OBJECT_STORE:
        return (
            f"{request.who} has only {format_size(store)} left for its object store, so most "
            "objects will go to disk. Lower memory=, or give object_store_memory=."
        )
    return None


def slow_store_on_macos(request: MemoryRequest) -> str | None:
    if not (request.is_on_macos and request.store and request.store > _LARGEST_STORE_ON_MACOS):
        return None
    return (
        f"{request.who} has a {format_size(request.store)} object store, and on macOS Ray is "
        f"slow with one above {format_size(_LARGEST_STORE_ON_MACOS)}. Ask for less."
    )


def too_little_memory(request: MemoryRequest, memory: int, fix: str) -> str:
    return (
        f"{request.who} has only {format_size(memory)} of memory for its tasks, and a Python "
        f"process that loads a few libraries takes more. {fix}."
    )


def whole_mib(size: float) -> int:
    return int(size // MIB) * MIB
