"""What a DataFrame's physical plan tells."""

from __future__ import annotations

import contextlib
from typing import Any

from py4j.protocol import Py4JError

_KEEPING_ORDER = ("Project", "Filter", "ArrowEvalPython", "BatchEvalPython", "BroadcastHashJoin")
_SHUFFLED = ("Exchange", "HashAggregate", "ObjectHashAggregate", "ShuffledHashJoin")


def order_after_shuffle(frame: Any) -> list[int] | None:
    """Where rows are in the order that a shuffle left them in, the places of its sort columns.

    None if their order means more than that, or may.
    """
    step = plan = frame._jdf.queryExecution().sparkPlan()
    while (name := step.nodeName()) in _KEEPING_ORDER:
        is_built_left = name == "BroadcastHashJoin" and step.buildSide().toString() == "BuildLeft"
        step = step.children().apply(int(is_built_left))
    if name != "SortMergeJoin":
        return [] if name in _SHUFFLED else None
    order, columns = plan.outputOrdering(), plan.output()
    keys = [columns.indexOf(order.apply(it).child()) for it in range(order.size())]
    return keys if len(keys) == step.leftKeys().size() and -1 not in keys else None


class PlanWatch:
    """Tells whether any plan in the JVM still uses a `mapInArrow` function."""

    def __init__(self, mapped: Any) -> None:
        """`mapped` is the very DataFrame that `mapInArrow` returned."""
        self._java = mapped.sparkSession._jvm.java.lang
        # Spark copies plan nodes freely, but every copy shares this one object.
        function = mapped._jdf.queryExecution().logical().functionExpr().func()
        self._reference = self._java.ref.WeakReference(function)

    def collect_garbage(self) -> None:
        with contextlib.suppress(Py4JError, OSError):
            self._java.System.gc()

    def is_alive(self) -> bool:
        try:
            return self._reference.get() is not None
        except (Py4JError, OSError):
            return False
