"""The errors that callers catch."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .console.text import printable

_Function = TypeVar("_Function", bound=Callable[..., Any])  # so that editors keep its docstring


class RayOnSparkError(Exception):
    """The base class of every error that this package raises."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it may quote a file, a name or a log


class ConfigError(RayOnSparkError, ValueError):
    """A setting is wrong, or cannot work on this Spark application."""


class StartupError(RayOnSparkError, RuntimeError):
    """The cluster did not start. Everything that had already started has been stopped again."""


class WorkerTimeoutError(RayOnSparkError, TimeoutError):
    """Fewer workers than you asked for were running when the time ran out."""


class ClusterClosedError(RayOnSparkError, RuntimeError):
    """The cluster was closed, or has failed.

    Ray calls and Datasets that needed the cluster raise this too.
    """


class TransferError(RayOnSparkError, RuntimeError):
    """Data could not be moved between Spark and Ray."""


class ColumnError(TransferError, TypeError):
    """A column has no matching type in the other engine, or does not fit its schema."""


def refuse_windows() -> None:
    """Call it before importing the rest of the package, which needs modules that Windows lacks."""
    if sys.platform == "win32":
        raise StartupError("ray-on-spark does not run on Windows itself, so run it inside WSL.")


def with_short_tracebacks(call: _Function) -> _Function:
    """Removes the frames below `call` from this package's errors, whose messages say it all.

    The causes of those errors, and all other exceptions, keep their frames.
    """

    @functools.wraps(call)
    def shortened(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True  # for pytest and IPython
        try:
            return call(*args, **kwargs)
        except RayOnSparkError as error:
            error.__traceback__ = None
            raise error  # Python 3.10 would put them back at a bare `raise`

    return cast(_Function, shortened)
