"""What failed workers mean for the cluster."""

from __future__ import annotations

import itertools
from collections.abc import Collection

from ray_on_spark_server.nodes import Cause, Node, State
from ray_on_spark_server.registry import Registry

_ATTEMPTS = 3
# Failures this far apart are no passing trouble. There is more patience for a cluster that has
# worked, or has a group that still may.
_SECONDS_IF_NONE_CAN_RUN = 10.0
_SECONDS_OTHERWISE = 300.0
_SECONDS_FOR_A_REPORT = 3.0


def hopeless_launches(registry: Registry, groups: Collection[str]) -> str | None:
    """The reason to give up, if no worker runs and each new one fails to launch."""
    live = registry.nodes()  # first, so that a node that ends meanwhile is in one list or both
    tried = [it for it in registry.history() if it.may_boot or _failed_to_launch(it)]
    failed = list(itertools.takewhile(_failed_to_launch, reversed(tried)))
    failing = {it.group for it in failed}
    if len(failed) < _ATTEMPTS or any(_gives_hope(it, failing) for it in live):
        return None
    none_can_run = len(failed) == len(tried) and failing == set(groups)
    patience = _SECONDS_IF_NONE_CAN_RUN if none_can_run else _SECONDS_OTHERWISE
    if failed[0].state_since - failed[-1].state_since < patience:
        return None
    return f"The last {len(failed)} workers failed to launch. {describe_failure(failed[0])}"


def failure_named_in(registry: Registry, text: str) -> str:
    """Of the worker whose Ray id is in `text`. Its report comes a moment after Ray's."""

    def named(nodes: list[Node]) -> list[Node]:
        return [it for it in nodes if it.ray_node_id and it.ray_node_id in text]

    registry.wait_for(lambda: not named(registry.nodes()), _SECONDS_FOR_A_REPORT)
    found = named(registry.nodes() + registry.history())
    return describe_failure(found[0]) if found and has_failed(found[0]) else ""


def has_failed(node: Node) -> bool:
    return node.ending is not None and node.ending.failed


def describe_failure(node: Node) -> str:
    assert node.ending
    where = f" on {node.host}" if node.host else ""
    return (
        f"Ray worker {node.node_id}{where} failed ({node.ending.cause}): {node.ending.detail}\n"
        f"{node.ending.log_tail}"
    ).strip()


def _gives_hope(node: Node, failing: Collection[str]) -> bool:
    return bool(node.ray_node_id) or (node.state is State.STARTING and node.group not in failing)


def _failed_to_launch(node: Node) -> bool:
    return node.ending is not None and node.ending.cause is Cause.LAUNCH_FAILED
