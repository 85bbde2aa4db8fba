"""Finds out which entries of the catalog one application's JVM lacks, and tells the user."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from py4j.protocol import Py4JError

from ..jobs import SparkHasStopped, UnsupportedSpark
from .catalog import CONTEXT, STOP, Extra, Needed

# An error that a member itself throws may be a race with Spark's threads, so one is not enough.
ERRORS_TO_GIVE_UP = 3
_SECONDS_THAT_AN_ERROR_COUNTS = 60.0
_REFUSAL = re.compile(r"(Method|Constructor) .* does not exist|not exist in the JVM|Py4JSecurity")

_log = logging.getLogger("ray_on_spark")


@dataclass
class _Record:
    lost: dict[Extra, str] = field(default_factory=dict)  # with the cause
    errors: dict[Extra, list[float]] = field(default_factory=dict)  # when the recent ones came
    is_on_trial: bool = True  # what is lost before the first trial is found again in it


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class JvmCalls:
    """All instances for one SparkContext share what they find."""

    def __init__(self, context: Any) -> None:
        if context._jsc is None:
            raise SparkHasStopped
        self.context = context
        with _lock:
            self._record = _records.setdefault(context, _Record())
        with self.need(CONTEXT):
            self.scala = context._jsc.sc()

    def has(self, *extras: Extra) -> bool:
        return not any(it in self._record.lost for it in extras)

    def has_failed_lately(self, extra: Extra) -> bool:
        return extra in self._record.errors

    @contextlib.contextmanager
    def attempt(self, extra: Extra) -> Iterator[None]:
        """Leaves the block at any error, so the fallback is the code that follows it."""
        try:
            yield
        except Exception as error:
            self.note(extra, error)

    @contextlib.contextmanager
    def need(self, needed: Needed) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.context._jsc is None or not is_refusal(error):
                raise
            raise UnsupportedSpark(
                f"This Spark lacks or bars what ray-on-spark needs {needed.purpose}: "
                f"{_cause(error)}. {needed.remedy}"
            ) from None

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Everything gets a new chance. All that is lost meanwhile is told in one line."""
        record = self._record
        with _lock:
            record.lost, record.errors, record.is_on_trial = {}, {}, True
        try:
            yield
        finally:
            with _lock:
                lost, record.is_on_trial = dict(record.lost), False
        if lost:
            _warn(lost)

    def note(self, extra: Extra, error: Exception) -> None:
        """A failed use of the extra. Once Spark has stopped, anything may fail."""
        _log.debug("Spark failed at %s", extra.benefit, exc_info=error)
        if self.is_stopped():
            return
        now, record = time.monotonic(), self._record
        with _lock:
            since = now - _SECONDS_THAT_AN_ERROR_COUNTS
            recent = [it for it in record.errors.get(extra, ()) if it > since]
            record.errors[extra] = [*recent, now]
        if is_refusal(error) or len(recent) + 1 >= ERRORS_TO_GIVE_UP:
            self._lose(extra, error)

    def is_stopped(self) -> bool:
        if self.context._jsc is None:
            return True
        if self.has(STOP):
            try:
                return bool(self.scala.isStopped())
            except Exception as error:
                # One broken connection proves nothing: the next call is made on a new one.
                if is_refusal(error):
                    self._lose(STOP, error)
        try:
            _ = self.context.defaultParallelism  # which a stopped context refuses to give
        except Exception as error:
            return self.context._jsc is None or not is_refusal(error)
        return False

    def _lose(self, extra: Extra, error: Exception) -> None:
        cause, record = _cause(error), self._record
        with _lock:
            is_news = extra not in record.lost and not record.is_on_trial
            record.lost.setdefault(extra, cause)
        if is_news:
            _warn({extra: cause})


def is_refusal(error: Exception) -> bool:
    """Whether the member is missing, changed or barred, so that no later call can succeed."""
    if isinstance(error, TypeError | AttributeError):
        return True
    # The subclasses are for a broken connection, and for what the member itself threw.
    return type(error) is Py4JError and bool(_REFUSAL.search(str(error)))


def _cause(error: Exception) -> str:
    """On one line, without the JVM's stack trace."""
    try:
        text = str(error)
    except Exception:  # Py4J asks the JVM for it
        text = ""
    lines = [it.strip(":. ") for it in text.splitlines() if it.strip() and not it.startswith("\t")]
    if not (call := re.match(r"An error occurred while calling \S+\.(\S+)\.", text)):
        return lines[0][:200] if lines else type(error).__name__
    if "Py4JSecurity" in text:
        return f"{call[1]} is barred"
    if is_refusal(error):
        return f"{call[1]} is missing or has another signature"
    return f"{call[1]} failed with {lines[1][:200] if lines[1:] else 'no answer'}"


def _warn(lost: dict[Extra, str]) -> None:
    losses = (f"Without {it.benefit} ({cause}), {it.fallback}." for it, cause in lost.items())
    _log.warning(
        "This Spark lacks or bars some calls, and the cluster goes on. %s", " ".join(losses)
    )
