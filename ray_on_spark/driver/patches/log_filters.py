"""Keeps from the user what Ray prints about an orderly close, or what we tell better."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ...node.ray_compat.features import OptionalFeature
from ...node.ray_compat.interfaces import Name
from ...node.ray_compat.patching import replaced
from .state import is_driver_of

FEWER_NOTICES = OptionalFeature(
    "a filter for Ray's notices that repeat ours or tell of an orderly close",
    Name("ray._private.worker:print_to_stdstream", parameters=("data",)),
)
_INFEASIBLE = re.compile("There are tasks with infeasible resource requests")
_RETRY = re.compile(r"Task .* failed\. There are \S+ retries remaining.* node .* dead")
_NO_CPU = "does not have any available CPUs"
_DATA_LOGGERS = ("ray.data.dataset", "ray.data._internal.plan")  # now, and in older releases


@contextlib.contextmanager
def without_false_hang_warning(address: str, can_get_cpus: Callable[[], bool]) -> Iterator[None]:
    """Ray Data says that a job will hang without a free CPU, though its tasks would bring one."""

    def is_true(record: logging.LogRecord) -> bool:
        return not (_NO_CPU in str(record.msg) and is_driver_of(address) and can_get_cpus())

    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _DATA_LOGGERS):
            logger.addFilter(is_true)
            stack.callback(logger.removeFilter, is_true)
        yield


def without_infeasible_notice(address: str) -> contextlib.AbstractContextManager[None]:
    """Ray's names no request. Our warning does, and the worker group that would fit."""
    return _without_notices(lambda text: bool(_INFEASIBLE.match(text)) and is_driver_of(address))


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Holds back standard error, and then passes on all but Ray's cries about lost objects."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_notices(lambda text: bool(_RETRY.match(text))))
        with contextlib.suppress(OSError):  # a host may have closed it
            real = stack.enter_context(open(os.dup(2), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
            os.dup2(held.fileno(), 2)
            stack.callback(_pass_on, held, real)
        yield


def _without_notices(is_noise: Callable[[str], bool]) -> contextlib.AbstractContextManager[None]:
    """Of those that Ray prints after `(raylet)`. What tasks print is never among them."""
    if not FEWER_NOTICES.is_available():
        return contextlib.nullcontext()
    module = sys.modules["ray._private.worker"]
    usual = module.print_to_stdstream

    def print_unless_noise(data: Any, *args: Any, **kwargs: Any) -> None:
        with FEWER_NOTICES.attempt():
            if data.get("pid") == "raylet" and all(map(is_noise, data["lines"])):
                return
        usual(data, *args, **kwargs)

    return replaced(module, "print_to_stdstream", print_unless_noise)


def _pass_on(held: Any, real: Any) -> None:
    with contextlib.suppress(OSError):
        os.dup2(real.fileno(), 2)
        held.seek(0)
        real.writelines(line for line in held if b"Attempting to recover" not in line)
        real.flush()
