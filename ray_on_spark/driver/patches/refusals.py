"""Makes Ray's calls raise our exception once their cluster has gone."""

from __future__ import annotations

import concurrent.futures
import contextlib
import gc
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NoReturn

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import Name
from ...node.ray_compat.patching import replaced

_SECONDS_TO_LEAVE_RAY = 5.0
# Where Ray's Python code calls its core worker, by file and function.
_CALLS = {
    ("_private/worker.py", "get_objects"): "object_refs",
    ("_private/worker.py", "wait"): "ray_waitables",
    ("_private/worker.py", "put_object"): None,
    ("remote_function.py", "_remote"): None,
    ("actor.py", "_remote"): None,
}

INTERRUPTION = OptionalFeature(
    "ClusterClosedError for calls that are under way at a close or a failure, which may instead "
    "end this process with exit code 0",
    Name("ray._private.auto_init_hook:auto_init_ray"),
    Name("ray._raylet:raise_sys_exit_with_custom_error_message"),
    Name("ray._raylet:sys"),
    Name("ray._raylet:ObjectRef"),
    Name("ray._private.worker:global_worker.node"),
    Name("ray._private.worker:global_worker.deserialize_objects"),
    Name("ray._private.worker:global_worker.get_objects", parameters=("object_refs",)),
    Name("ray._private.worker:global_worker.put_object"),
    Name("ray._private.worker:wait", parameters=("ray_waitables",)),
    Name("ray.remote_function:RemoteFunction._remote"),
    Name("ray.actor:ActorClass._remote"),
)
NO_LOCAL_RAY = OptionalFeature(
    "ClusterClosedError from ray.init() after a failure",
    Name("ray._private.services:canonicalize_bootstrap_address", parameters=("addr",)),
)
QUICK_EXIT = OptionalFeature(
    "a prompt exit on an uncaught exception after a failure",
    Name("ray._private.worker:custom_excepthook"),
    Name("ray._private.worker:normal_excepthook"),
)

Refusal = Callable[[], Exception]
_refusals = contextlib.ExitStack()


def interrupt_calls(refusal: Refusal, in_every_thread: bool) -> None:
    """Calls under way, and later ones that would start a local Ray, raise `refusal` instead.

    Without `in_every_thread`, later calls of this thread and of new ones are left to Ray.
    """
    if INTERRUPTION.is_available():
        with INTERRUPTION.attempt():
            _interrupt_calls(refusal, in_every_thread)


def _interrupt_calls(refusal: Refusal, in_every_thread: bool) -> None:
    closer, raylet = threading.current_thread(), sys.modules["ray._raylet"]
    worker = sys.modules["ray._private.worker"].global_worker
    node, others = weakref.ref(worker.node), weakref.WeakSet(threading.enumerate())
    others.discard(closer)
    client = sys.modules["ray"].util.client.ray

    def is_refused() -> bool:
        if worker.node is not None and worker.node is node():  # still being disconnected
            return threading.current_thread() is not closer
        is_gone = worker.node is None and not client.is_connected()
        return is_gone and (in_every_thread or threading.current_thread() in others)

    def is_new_call_refused() -> bool:
        return is_refused() and not client.is_connected()  # that call is for the client's cluster

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise refusal() from None

    class System:
        """A waiting call asks this about once a second."""

        def is_finalizing(self) -> bool:
            return is_refused() or sys.is_finalizing()

        def __getattr__(self, name: str) -> Any:
            return getattr(sys, name)

    _guard(sys.modules["ray._private.auto_init_hook"], "auto_init_ray", is_new_call_refused, refuse)
    _guard(raylet, "raise_sys_exit_with_custom_error_message", is_refused, refuse)
    with contextlib.ExitStack() as meanwhile:
        meanwhile.enter_context(replaced(raylet, "sys", System()))
        meanwhile.enter_context(replaced(worker, "deserialize_objects", refuse))
        _wait_until_no_call_is_under_way(worker.core_worker)
    for future in gc.get_referrers(concurrent.futures.Future):
        if not isinstance(future, concurrent.futures.Future):
            continue
        # Not Ray Client's subclass: its session may be with another cluster, and ends its own.
        if type(getattr(future, "object_ref", None)) is raylet.ObjectRef:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(refusal())  # of `await ref`


def refuse_to_replace(address: str, refusal: Refusal) -> None:
    """After a failure, a bare `ray.init()` would go on with a local Ray as if all were well."""
    if NO_LOCAL_RAY.is_available():
        services: Any = importlib.import_module("ray._private.services")
        find = services.canonicalize_bootstrap_address

        def checked(addr: str | None, *args: Any, **kwargs: Any) -> Any:
            if addr in (None, "auto", address):
                raise refusal() from None
            return find(addr, *args, **kwargs)

        _refusals.enter_context(replaced(services, "canonicalize_bootstrap_address", checked))
    # Ray's own hook would wait a minute to tell the dead head of an uncaught exception.
    if QUICK_EXIT.is_available():
        worker = sys.modules["ray._private.worker"]
        if sys.excepthook is worker.custom_excepthook:
            _refusals.enter_context(replaced(sys, "excepthook", worker.normal_excepthook))


def stop_refusing() -> None:
    _refusals.close()


def _wait_until_no_call_is_under_way(core_worker: Any) -> None:
    deadline = time.monotonic() + _SECONDS_TO_LEAVE_RAY
    while (calls := list(_calls_of_other_threads())) and time.monotonic() < deadline:
        # Older releases never look up from a wait, but a freed object ends it.
        if hasattr(core_worker, "free_objects"):
            for awaited in calls:
                with contextlib.suppress(Exception, SystemExit):  # the raylet may be dead
                    core_worker.free_objects([it for it in awaited if hasattr(it, "binary")], True)
        time.sleep(0.05)


def _calls_of_other_threads() -> Iterator[Collection[Any]]:
    """For each, the objects that it waits for."""
    folder = os.path.dirname(sys.modules["ray"].__file__ or "")
    for thread, innermost in sys._current_frames().items():
        frame: FrameType | None = None if thread == threading.get_ident() else innermost
        while frame:
            call = (frame.f_code.co_filename.removeprefix(f"{folder}/"), frame.f_code.co_name)
            if call in _CALLS:
                yield frame.f_locals.get(_CALLS[call] or "") or ()
                break
            frame = frame.f_back


def _guard(owner: Any, name: str, applies: Callable[[], bool], instead: Callable[..., Any]) -> None:
    usual = getattr(owner, name)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return (instead if applies() else usual)(*args, **kwargs)

    _refusals.enter_context(replaced(owner, name, guarded))
