"""Whether a worker that vanished from its container was killed for memory.

Only Spark hears that from YARN or Kubernetes, some seconds after the worker has gone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ray_on_spark_server.nodes import Cause, Ending, Node, State

from ..actions import Action, AskSparkAboutTask, Conclude, Standing
from ..state import Phase, Picture

SECONDS_FOR_SPARKS_REASON = 8.0
_SEEN_FROM_OUTSIDE = (Cause.CRASHED, Cause.OUT_OF_MEMORY)  # unless the node itself reported them
_VANISHED = (Cause.EXECUTOR_LOST, Cause.CONTACT_LOST, Cause.TASK_KILLED)


def needs_inquest(node: Node, ending: Ending) -> bool:
    is_hearsay = ending.cause in _SEEN_FROM_OUTSIDE and not ending.log_tail
    return bool(node.executor and node.owner) and (is_hearsay or ending.cause in _VANISHED)


def hold_inquests(picture: Picture) -> Iterator[Action]:
    for node in picture.nodes(State.STOPPING):
        if not node.under_inquest or node.unexplained:
            continue
        assert node.ending
        yield Standing(condition := ("inquest", node.node_id))
        is_over = picture.seconds_standing(condition) >= SECONDS_FOR_SPARKS_REASON
        sparks = picture.spark.task_failures.get(node.node_id)
        advice = picture.settings.plan.worker_advice
        if node.ending.cause is Cause.OUT_OF_MEMORY:
            yield Conclude(node, _with_advice(node.ending, advice))
        elif sparks and sparks.cause is not Cause.TASK_KILLED:  # that answers an earlier question
            found = dataclasses.replace(sparks, log_tail=node.ending.log_tail)
            yield Conclude(node, _with_advice(found, advice))
        elif is_over or picture.phase is Phase.CLOSING:
            yield Conclude(node, node.ending)
        else:
            yield AskSparkAboutTask(node)


def _with_advice(ending: Ending, advice: str) -> Ending:
    if advice in ending.detail:  # from its supervisor
        return ending
    if ending.cause is Cause.OUT_OF_MEMORY:
        return dataclasses.replace(ending, detail=f"{ending.detail} {advice}")
    if ending.exit_code == 137:  # all that YARN says where a cgroup does the killing
        hint = f"That is SIGKILL, which is often for memory. {advice}"
        return dataclasses.replace(ending, detail=f"{ending.detail} {hint}")
    return ending
