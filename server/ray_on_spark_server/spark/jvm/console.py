"""The calls with which `LogFilter` reaches Spark's progress bar and log."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from .availability import JvmCalls
from .gateway import java_class

_LOG4J = "org.apache.logging.log4j"
_STAGE_INFO_FIELDS = (  # in the order of its constructor
    "stageId",
    "attemptNumber",
    "name",
    "numTasks",
    "rddInfos",
    "parentIds",
    "details",
    "taskMetrics",
    "taskLocalityPreferences",
    "shuffleDepId",
    "resourceProfileId",
    "isShufflePushEnabled",
    "shuffleMergerCount",
)


class Console:
    """What Spark's driver prints about stages: its progress bar and its warnings.

    Any call may raise, so make it inside `JvmCalls.attempt`.
    """

    def __init__(self, calls: JvmCalls) -> None:
        self._context = calls.context
        self._scala = calls.scala

    def has_bar(self) -> bool:
        return self._bar is not None

    def shows_warnings(self) -> bool:
        return bool(self._root_logger.isWarnEnabled())

    def begun_stage(self, job_id: int) -> int | None:
        """The id of a job's only stage, once Spark's status store knows that it has begun."""
        job = self._scala.statusTracker().getJobInfo(job_id)
        if not job.isDefined():
            return None
        stage_id: int = job.get().stageIds()[0]
        live = self._live_stage(stage_id)
        return stage_id if live and live.status().name() != "PENDING" else None

    def is_live(self, stage_id: int) -> bool:
        """A cancelled stage stays live until its last task has been killed."""
        return self._live_stage(stage_id) is not None

    def pause_bar(self) -> None:
        """Erases the bar. Nothing is then drawn for half a second."""
        if self._bar is not None:
            self._bar.finishAll()

    def take_off_bar(self, stage_id: int) -> None:
        """The bar skips a stage without a submission time, so this swaps in such a copy.

        Spark puts the real one back when the stage ends. As of 4.3, it has no way to hide one job.
        """
        if not (live := self._live_stage(stage_id)):
            return
        real = live.info()  # the scheduler's own, so it must not change
        untimed = self._stage_info(*(getattr(real, field)() for field in _STAGE_INFO_FIELDS))
        self.pause_bar()  # a redraw that saw the time vanish would end the bar's thread
        getattr(live, "info_$eq")(untimed)
        if real.completionTime().isDefined():
            getattr(live, "info_$eq")(real)

    @contextlib.contextmanager
    def without_lines(self, pattern: str) -> Iterator[None]:
        """Inside this block, Spark's log drops the messages that the pattern matches in full."""
        create, deny, neutral = self._regex_filter
        config, dropping = self._root_logger.get(), create(pattern, None, False, deny, neutral)
        config.addFilter(dropping)
        try:
            yield
        finally:
            config.removeFilter(dropping)

    @functools.cached_property
    def _bar(self) -> Any:
        found = self._scala.progressBar()
        return found.get() if found.isDefined() else None

    @functools.cached_property
    def _root_logger(self) -> Any:
        return java_class(self._context, f"{_LOG4J}.LogManager").getRootLogger()

    @functools.cached_property
    def _regex_filter(self) -> tuple[Any, Any, Any]:
        result = java_class(self._context, f"{_LOG4J}.core.Filter$Result")
        kind = java_class(self._context, f"{_LOG4J}.core.filter.RegexFilter")
        return kind.createFilter, result.DENY, result.NEUTRAL

    @functools.cached_property
    def _stage_info(self) -> Any:
        return java_class(self._context, "org.apache.spark.scheduler.StageInfo")

    @functools.cached_property
    def _pair(self) -> Any:
        return java_class(self._context, "scala.Tuple2")

    @functools.cached_property
    def _live_stages(self) -> Any:
        listener = self._scala.statusStore().listener().get()
        kind = java_class(self._context, "org.apache.spark.status.AppStatusListener")
        field = kind._java_lang_class.getDeclaredField("liveStages")
        field.setAccessible(True)
        return field.get(listener)

    def _live_stage(self, stage_id: int) -> Any:
        return self._live_stages[self._pair(stage_id, 0)]
