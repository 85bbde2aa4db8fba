"""Tracks which calls of the catalog fail in one application's JVM, and warns the user."""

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
from .catalog import CONTEXT, STOP, NeededCall, OptionalCall

# An error that a member itself throws may be a race with Spark's threads, so one is not enough.
ERRORS_TO_GIVE_UP = 3
_SECONDS_THAT_AN_ERROR_COUNTS = 60.0
_REFUSAL = re.compile(r"(Method|Constructor) .* does not exist|not exist in the JVM|Py4JSecurity")

_log = logging.getLogger("ray_on_spark")


@dataclass
class _Findings:
    unavailable: dict[OptionalCall, str] = field(default_factory=dict)  # with the cause
    errors: dict[OptionalCall, list[float]] = field(default_factory=dict)  # the recent ones' times
    is_in_trial: bool = True  # no warnings before the first trial, which repeats them


_findings_by_context: weakref.WeakKeyDictionary[Any, _Findings] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class JvmCalls:
    """Guards the calls into the JVM: `attempt` for an optional one, `need` for a needed one.

    An optional call is given up at once if the JVM *refuses* it, as missing, changed or blocked,
    and otherwise after repeated errors. All instances for one SparkContext share what they find.
    """

    def __init__(self, context: Any) -> None:
        if context._jsc is None:
            raise SparkHasStopped
        self.context = context
        with _lock:
            self._findings = _findings_by_context.setdefault(context, _Findings())
        with self.need(CONTEXT):
            self.scala = context._jsc.sc()

    def has(self, *calls: OptionalCall) -> bool:
        """Whether none of those calls has been given up."""
        return not any(it in self._findings.unavailable for it in calls)

    def has_failed_lately(self, call: OptionalCall) -> bool:
        return call in self._findings.errors

    @contextlib.contextmanager
    def attempt(self, call: OptionalCall) -> Iterator[None]:
        """Swallows any error, so the fallback is the code that follows the block."""
        try:
            yield
        except Exception as error:
            self.record_failure(call, error)

    @contextlib.contextmanager
    def need(self, needed: NeededCall) -> Iterator[None]:
        """Turns a refusal into `UnsupportedSpark`."""
        try:
            yield
        except Exception as error:
            if self.context._jsc is None or not is_refusal(error):
                raise
            raise UnsupportedSpark(
                f"This Spark lacks or blocks what ray-on-spark needs {needed.purpose}: "
                f"{_cause(error)}. {needed.remedy}"
            ) from None

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Forgets all earlier failures, and reports those inside the block in one warning."""
        findings = self._findings
        with _lock:
            findings.unavailable, findings.errors, findings.is_in_trial = {}, {}, True
        try:
            yield
        finally:
            with _lock:
                unavailable, findings.is_in_trial = dict(findings.unavailable), False
        if unavailable:
            _warn(unavailable)

    def record_failure(self, call: OptionalCall, error: Exception) -> None:
        """Failures after Spark has stopped do not count, since anything may fail then."""
        _log.debug("Spark failed at %s", call.benefit, exc_info=error)
        if self.is_stopped():
            return
        now, findings = time.monotonic(), self._findings
        with _lock:
            since = now - _SECONDS_THAT_AN_ERROR_COUNTS
            recent = [it for it in findings.errors.get(call, ()) if it > since]
            findings.errors[call] = [*recent, now]
        if is_refusal(error) or len(recent) + 1 >= ERRORS_TO_GIVE_UP:
            self._give_up(call, error)

    def is_stopped(self) -> bool:
        if self.context._jsc is None:
            return True
        if self.has(STOP):
            try:
                return bool(self.scala.isStopped())
            except Exception as error:
                # One broken connection proves nothing: the next call is made on a new one.
                if is_refusal(error):
                    self._give_up(STOP, error)
        try:
            _ = self.context.defaultParallelism  # which a stopped context refuses to give
        except Exception as error:
            return self.context._jsc is None or not is_refusal(error)
        return False

    def _give_up(self, call: OptionalCall, error: Exception) -> None:
        cause, findings = _cause(error), self._findings
        with _lock:
            must_warn = call not in findings.unavailable and not findings.is_in_trial
            findings.unavailable.setdefault(call, cause)
        if must_warn:
            _warn({call: cause})


def is_refusal(error: Exception) -> bool:
    """Whether the member is missing, changed or blocked, so that no later call can succeed."""
    if isinstance(error, TypeError | AttributeError):
        return True
    # The subclasses are for a broken connection, and for what the member itself threw.
    return type(error) is Py4JError and bool(_REFUSAL.search(str(error)))


def _cause(error: Exception) -> str:
    """The error on one line, without the JVM's stack trace."""
    try:
        text = str(error)
    except Exception:  # Py4J asks the JVM for the text, which can fail too
        text = ""
    lines = [it.strip(":. ") for it in text.splitlines() if it.strip() and not it.startswith("\t")]
    if not (call := re.match(r"An error occurred while calling \S+\.(\S+)\.", text)):
        return lines[0][:200] if lines else type(error).__name__
    if "Py4JSecurity" in text:
        return f"{call[1]} is blocked"
    if is_refusal(error):
        return f"{call[1]} is missing or has another signature"
    return f"{call[1]} failed with {lines[1][:200] if lines[1:] else 'no answer'}"


def _warn(unavailable: dict[OptionalCall, str]) -> None:
    losses = (
        f"Without {it.benefit} ({cause}), {it.fallback}." for it, cause in unavailable.items()
    )
    _log.warning(
        "This Spark lacks or blocks some calls, and the cluster goes on. %s", " ".join(losses)
    )
