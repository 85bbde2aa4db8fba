"""This process's own connection to Ray, and how it is ended without ending the process.

Left to itself, Ray answers a call that is under way at `ray.shutdown()` with `SystemExit(0)`, an
exit or no answer at all, and the next call with a new local Ray. All of this rests on Ray's
private interfaces.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import gc
import importlib
import os
import socket
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, NoReturn

from .host_process import replaced

_SECONDS_TO_LEAVE_RAY = 5.0
# Where Ray's Python code calls its core worker, by file and function.
_CALLS = {
    ("worker.py", "get_objects"): "object_refs",
    ("worker.py", "wait"): "ray_waitables",
    ("worker.py", "put_object"): None,
    ("remote_function.py", "_remote"): None,
    ("actor.py", "_remote"): None,
}

Refusal = Callable[[], Exception]

_refusals = contextlib.ExitStack()
_explanation = contextlib.ExitStack()


def is_connected() -> bool:
    """To any cluster."""
    ray = sys.modules.get("ray")
    return bool(ray and getattr(ray, "is_initialized", bool)())


def is_driver_of(address: str) -> bool:
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return bool(worker and worker.connected and worker.node and worker.node.gcs_address == address)


def disconnect(address: str, client_port: int) -> None:
    """From that cluster only. Ray ends a process that stays connected to a head that is gone."""
    if client := sys.modules.get("ray.util.client"):
        host = address.rpartition(":")[0].strip("[]")
        for session in [it for it in client._all_contexts if _leads_to(it, host, client_port)]:
            _end_client_session(client, session)
    if is_driver_of(address):
        with sys.modules["ray._private.client_mode_hook"].disable_client_hook(), safe_shutdown():
            sys.modules["ray"].shutdown()


def safe_shutdown() -> contextlib.AbstractContextManager[None]:
    """Ray exits the process if another thread drops a reference while the core worker stops.

    Any thread may, by collecting garbage. So the core worker is put out of their reach first.
    """
    module = sys.modules["ray._private.worker"]
    usual = module.disconnect

    def disconnect_and_stop(*args: Any, **kwargs: Any) -> None:
        usual(*args, **kwargs)
        worker = module.global_worker
        if worker.mode == module.SCRIPT_MODE and hasattr(worker, "core_worker"):
            vars(worker).pop("core_worker").shutdown_driver()

    return replaced(module, "disconnect", disconnect_and_stop)


def interrupt_calls(refusal: Refusal, in_every_thread: bool) -> None:
    """Calls under way, and later ones that would start a local Ray, raise `refusal` instead.

    Without `in_every_thread`, later calls of this thread and of new ones are left to Ray.
    """
    closer, raylet = threading.current_thread(), sys.modules["ray._raylet"]
    worker = sys.modules["ray._private.worker"].global_worker
    node, others = weakref.ref(worker.node), weakref.WeakSet(threading.enumerate())
    others.discard(closer)

    def is_refused() -> bool:
        if worker.node is not None and worker.node is node():  # still being disconnected
            return threading.current_thread() is not closer
        is_gone = worker.node is None and not sys.modules["ray"].util.client.ray.is_connected()
        return is_gone and (in_every_thread or threading.current_thread() in others)

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise refusal() from None

    class System:
        """A waiting call asks this about once a second."""

        def is_finalizing(self) -> bool:
            return is_refused() or sys.is_finalizing()

        def __getattr__(self, name: str) -> Any:
            return getattr(sys, name)

    _guard(sys.modules["ray._private.auto_init_hook"], "auto_init_ray", is_refused, refuse)
    _guard(raylet, "raise_sys_exit_with_custom_error_message", is_refused, refuse)
    with contextlib.ExitStack() as meanwhile:
        meanwhile.enter_context(replaced(raylet, "sys", System()))
        meanwhile.enter_context(replaced(worker, "deserialize_objects", refuse))
        _wait_until_no_call_is_under_way(worker.core_worker)
    for future in gc.get_referrers(concurrent.futures.Future):
        if isinstance(future, concurrent.futures.Future) and hasattr(future, "object_ref"):
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                future.set_exception(refusal())  # of `await ref`


def refuse_to_replace(address: str, refusal: Refusal) -> None:
    """After a failure, a bare `ray.init()` would go on with a local Ray as if all were well."""
    services: Any = importlib.import_module("ray._private.services")
    find = services.canonicalize_bootstrap_address

    def checked(asked: str | None, *args: Any, **kwargs: Any) -> Any:
        if asked in (None, "auto", address):
            raise refusal() from None
        return find(asked, *args, **kwargs)

    _refusals.enter_context(replaced(services, "canonicalize_bootstrap_address", checked))
    # Ray's own hook would wait a minute to tell the dead head of an uncaught exception.
    worker = sys.modules["ray._private.worker"]
    if sys.excepthook is worker.custom_excepthook:
        _refusals.enter_context(replaced(sys, "excepthook", worker.normal_excepthook))


def explain_raylet_death(address: str, cause: Callable[[], str]) -> None:
    """Ray fails waiting tasks the moment that the head's raylet goes, and says only that."""
    stop_explaining()
    error = sys.modules["ray.exceptions"].LocalRayletDiedError
    say = error.__str__

    def explained(it: Exception) -> str:
        is_anothers = is_connected() and not is_driver_of(address)
        return f"{say(it)} {'' if is_anothers else cause()}".strip()

    _explanation.enter_context(replaced(error, "__str__", explained))


def explain_node_death(cause: Callable[[str], str]) -> None:
    """Ray says only that a task's node is dead. `cause` takes that text, with the node's id."""
    error = sys.modules["ray.exceptions"].NodeDiedError
    say = error.__str__
    explained = replaced(error, "__str__", lambda it: f"{say(it)}\n{cause(say(it))}".strip())
    _explanation.enter_context(explained)


def stop_explaining() -> None:
    _explanation.close()


def is_imported() -> bool:
    return hasattr(sys.modules.get("ray._private.worker"), "disconnect")


def stop_refusing() -> None:
    _refusals.close()


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Holds back standard error, and then passes on all but Ray's cries about lost objects."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a host may have closed it
            real = stack.enter_context(open(os.dup(2), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
            os.dup2(held.fileno(), 2)
            stack.callback(_pass_on, held, real)
        yield


def _pass_on(held: Any, real: Any) -> None:
    with contextlib.suppress(OSError):
        os.dup2(real.fileno(), 2)
        held.seek(0)
        real.writelines(line for line in held if b"Attempting to recover" not in line)
        real.flush()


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
            file = frame.f_code.co_filename
            call = (os.path.basename(file), frame.f_code.co_name)
            if call in _CALLS and file.startswith(folder):
                yield frame.f_locals.get(_CALLS[call] or "") or ()
                break
            frame = frame.f_back


def _leads_to(session: Any, head_host: str, port: int) -> bool:
    host, _, its_port = getattr(session.client_worker, "_conn_str", "").rpartition(":")
    if its_port != str(port):
        return False
    with contextlib.suppress(OSError):
        found = {it[4][0] for it in socket.getaddrinfo(host.strip("[]"), None)}
        return bool(found & {head_host, "127.0.0.1", "::1"})
    return False


def _end_client_session(client: Any, session: Any) -> None:
    if len(client._all_contexts) > 1:  # Ray's own way would end them all
        session.disconnect()
        client._all_contexts.discard(session)
        return
    before = client.ray.set_context(session)
    client.ray.disconnect()
    client.ray.set_context(before)


def _guard(owner: Any, name: str, applies: Callable[[], bool], instead: Callable[..., Any]) -> None:
    usual = getattr(owner, name)

    def guarded(*args: Any, **kwargs: Any) -> Any:
        return (instead if applies() else usual)(*args, **kwargs)

    _refusals.enter_context(replaced(owner, name, guarded))
