"""The actors behind a DataFrame from `map_in_ray`, and which of them gets the next chunk."""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future

from ray_on_spark.data.pool_members import Member
from ray_on_spark.errors import TransferError

_CHUNKS_FOR_EACH = 2  # one to work on, and the next on its way


class Pool:
    """`keep` adds and removes members. It runs in a thread, from when a task comes until `rest`."""

    def __init__(self, name: str, keep: Callable[["Pool"], None]) -> None:
        self.name = name
        self.rows = 0
        self.is_closed = False
        self.members: tuple[Member, ...] = ()
        self.waiting: deque[Future[Member]] = deque()
        self._keep = keep
        self._is_kept = False
        self._lanes: Counter[int] = Counter()  # by Spark task
        self._left_at = self._refusing_until = 0.0
        self._refusal = ""
        self._lock = threading.Lock()

    def close(self) -> None:
        self.is_closed = True

    @property
    def built(self) -> list[Member]:
        return [it for it in self.members if it.address and not it.death]

    @property
    def placed(self) -> list[Member]:
        return [it for it in self.members if it.is_placed]

    @property
    def is_used(self) -> bool:
        return bool(self._lanes)

    @property
    def seconds_unused(self) -> float:
        return 0 if self._lanes else time.monotonic() - self._left_at

    @property
    def is_refusing(self) -> bool:
        return time.monotonic() < self._refusing_until

    def lanes_for_each_task(self) -> int:
        """Together a little more than the actors can take, so that a lack of them shows."""
        return 1 - (-_CHUNKS_FOR_EACH * len(self.built) // max(1, len(self._lanes)))

    @contextlib.contextmanager
    def used_by(self, task: int) -> Iterator[None]:
        with self._lock:
            self._lanes[task] += 1
            if not self._is_kept:
                self._is_kept = True
                name = "ray-on-spark pool"
                threading.Thread(target=self._keep, args=(self,), name=name, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._left_at = time.monotonic()
                self._lanes -= Counter([task])

    def rest(self) -> bool:
        """Whether there is nothing left to keep."""
        with self._lock:
            self._is_kept = bool(self.members or self._lanes)
            return not self._is_kept

    @contextlib.contextmanager
    def turn(self) -> Iterator[Future[Member]]:
        """For one chunk: the member that is to have it, once one is free."""
        turn: Future[Member] = Future()
        with self._lock:
            self.waiting.append(turn)
        self.assign()
        try:
            yield turn
        finally:
            with self._lock:
                if not turn.done():
                    self.waiting.remove(turn)
                elif not turn.exception():
                    turn.result().chunks -= 1
                    turn.result().used_at = time.monotonic()
            self.assign()

    def assign(self) -> None:
        with self._lock:
            while self.waiting and self.is_refusing:
                self.waiting.popleft().set_exception(TransferError(f"map_in_ray: {self._refusal}"))
            while self.waiting and (built := self.built):
                if (member := min(built, key=lambda it: it.chunks)).chunks >= _CHUNKS_FOR_EACH:
                    return
                member.chunks += 1
                self.waiting.popleft().set_result(member)

    def refuse(self, why: str, seconds: float = 1.0) -> None:
        """Fails the tasks that wait, and those that come for so long."""
        self._refusal, self._refusing_until = why, time.monotonic() + seconds
        self.assign()

    def add(self, member: Member) -> None:
        with self._lock:
            self.members += (member,)

    def dismiss(self, members: Collection[Member], *, if_free: bool = False) -> None:
        with self._lock:
            leaving = [it for it in members if not (if_free and it.chunks)]
            self.members = tuple(it for it in self.members if it not in leaving)
        for member in leaving:
            member.end()
