"""Connections by thread, in front of a pool that hands any connection to any thread.

The JVM serves each of Py4J's connections with one thread, which is where Spark keeps a job's
group, tags and call site. Without pinned threads, whoever calls next gets those of the last caller.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

# Also those that only read: one that had the user's connection would cost the user their group.
_NAMES_OF_OUR_THREADS = ("ray-on-spark", "to_ray", "to_spark")


class _Idle(list[Any]):
    """Connections that no call is using. They close when the thread that has them ends."""

    def __del__(self) -> None:
        for connection in self:
            connection.close()


class ThreadConnections:
    """Our threads get new connections of their own. The user's go on sharing the pool."""

    def __init__(
        self, connect: Callable[[], Any], take: Callable[[], Any], give_back: Callable[[Any], None]
    ) -> None:
        self._connect = connect
        self._take_from_pool = take
        self._give_to_pool = give_back
        self._thread = threading.local()
        self._for_finalizers = _Idle()

    def take(self) -> Any:
        if (idle := self._idle()) is None:
            return self._take_from_pool()
        try:
            return idle.pop()
        except IndexError:
            return self._connect()

    def give_back(self, connection: Any) -> None:
        if (idle := self._idle()) is None:
            self._give_to_pool(connection)
        else:
            idle.append(connection)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Meanwhile a thread of the user's has to itself the connection that it would get next."""
        if self._idle() is not None:
            yield
            return
        self._thread.idle = idle = _Idle([self._take_from_pool()])
        try:
            yield
        finally:
            self._thread.idle = None
            while idle:
                self._give_to_pool(idle.pop(0))

    def finalize(self, release: Callable[..., None], *arguments: Any) -> None:
        """Python may collect our objects in any thread, which must not stir the pool either."""
        before = getattr(self._thread, "idle", None)
        self._thread.idle = self._for_finalizers
        try:
            release(*arguments)
        finally:
            self._thread.idle = before

    def _idle(self) -> _Idle | None:
        idle: _Idle | None = getattr(self._thread, "idle", None)
        if idle is None and threading.current_thread().name.startswith(_NAMES_OF_OUR_THREADS):
            self._thread.idle = idle = _Idle()
        return idle
