"""Makes Ray's calls raise `ClusterClosedError` once their cluster has closed or failed.

Ray answers a call that is under way at `ray.shutdown()` with `SystemExit(0)`, an exit of the
process, or no answer at all. The next call starts a new local Ray. Last seen in Ray 2.61.

These patches are applied as a cluster ends, and stay until `stop_refusing`.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import gc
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
from .patching import Patch, wrapped

_SECONDS_TO_LEAVE_RAY = 5.0
# Where Ray's Python code calls its core worker, by file and function. The value is the local
# variable that holds the objects for which the call waits.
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

MakeError = Callable[[], Exception]

_applied = contextlib.ExitStack()


def interrupt_calls(make_error: MakeError, in_every_thread: bool) -> None:
    """Makes calls that are under way raise the error, and later ones that would start a local Ray.

    Without `in_every_thread`, the later calls of this thread and of new threads are left to Ray:
    a user who has closed the cluster may go on to use Ray without it.
    """
    if INTERRUPTION.is_available():
        with INTERRUPTION.attempt():
            _interrupt_calls(make_error, in_every_thread)


def refuse_init(address: str, make_error: MakeError) -> None:
    """After a failure, a bare `ray.init()` would go on with a local Ray as if all were well."""

    def refuse(original: Callable[..., Any], addr: str | None, *args: Any, **kwargs: Any) -> Any:
        if addr in (None, "auto", address):
            raise make_error() from None
        return original(addr, *args, **kwargs)

    if NO_LOCAL_RAY.is_available():  # which imports Ray
        services = sys.modules["ray._private.services"]
        _applied.enter_context(wrapped(services, "canonicalize_bootstrap_address", refuse))


def skip_rays_excepthook() -> None:
    """Ray's hook would try for a minute to report an uncaught exception to the dead head."""
    if QUICK_EXIT.is_available():
        worker = sys.modules["ray._private.worker"]
        if sys.excepthook is worker.custom_excepthook:
            _applied.enter_context(
                wrapped(sys, "excepthook", lambda _, *error: worker.normal_excepthook(*error))
            )


def stop_refusing() -> None:
    """Undoes the patches of this module."""
    _applied.close()


class _Sys:
    """Stands in for the module `sys` inside Ray, so that a patch of it reaches nobody else."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys, name)


def _interrupt_calls(make_error: MakeError, in_every_thread: bool) -> None:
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
        raise make_error() from None

    def refusing(owner: Any, name: str, applies: Callable[[], bool]) -> Patch:
        def guard(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return (refuse if applies() else original)(*args, **kwargs)

        return wrapped(owner, name, guard)

    auto_init = sys.modules["ray._private.auto_init_hook"]
    _applied.enter_context(refusing(auto_init, "auto_init_ray", is_new_call_refused))
    _applied.enter_context(refusing(raylet, "raise_sys_exit_with_custom_error_message", is_refused))
    # A waiting call asks `sys.is_finalizing` about once a second, and returns if that is true.
    rays_sys = _Sys()
    with (
        wrapped(rays_sys, "is_finalizing", lambda original: is_refused() or original()),
        replaced(raylet, "sys", rays_sys),
        wrapped(worker, "deserialize_objects", refuse),
    ):
        _wait_until_no_call_is_under_way(worker.core_worker)
    _fail_futures(raylet.ObjectRef, make_error)


def _wait_until_no_call_is_under_way(core_worker: Any) -> None:
    deadline = time.monotonic() + _SECONDS_TO_LEAVE_RAY
    while (calls := list(_calls_of_other_threads())) and time.monotonic() < deadline:
        # In Ray 2.37 a waiting call never asks whether to stop, but freeing its objects ends it.
        if hasattr(core_worker, "free_objects"):
            for awaited in calls:
                with contextlib.suppress(Exception, SystemExit):  # the raylet may be dead
                    core_worker.free_objects([it for it in awaited if hasattr(it, "binary")], True)
        time.sleep(0.05)


def _calls_of_other_threads() -> Iterator[Collection[Any]]:
    """For each other thread that is in a call to Ray, the objects that it waits for."""
    folder = os.path.dirname(sys.modules["ray"].__file__ or "")
    for thread, innermost in sys._current_frames().items():
        frame: FrameType | None = None if thread == threading.get_ident() else innermost
        while frame:
            call = (frame.f_code.co_filename.removeprefix(f"{folder}/"), frame.f_code.co_name)
            if call in _CALLS:
                yield frame.f_locals.get(_CALLS[call] or "") or ()
                break
            frame = frame.f_back


def _fail_futures(object_ref_class: type, make_error: MakeError) -> None:
    """Ends each `await ref`. Ray keeps no list of the futures that it has made for those."""
    for future in gc.get_referrers(concurrent.futures.Future):
        if not isinstance(future, concurrent.futures.Future):
            continue
        # Not Ray Client's subclass: its session may be with another cluster, and ends its own.
        if type(getattr(future, "object_ref", None)) is object_ref_class:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(make_error())
