"""What failed workers mean for the cluster."""

from __future__ import annotations

import itertools

from ray_on_spark_server.nodes import Cause, Node, State
from ray_on_spark_server.registry import Registry

_ATTEMPTS = 3
# Failures this far apart are no passing trouble. A cluster that has worked gets more patience.
_SECONDS_IF_NONE_EVER_RAN = 10.0
_SECONDS_OTHERWISE = 300.0


def hopeless_launches(registry: Registry) -> str | None:
    """The reason to give up, if no worker runs and each new one fails to launch."""
    tried = [it for it in registry.history() if it.may_boot or _failed_to_launch(it)]
    failed = list(itertools.takewhile(_failed_to_launch, reversed(tried)))
    if len(failed) < _ATTEMPTS or registry.nodes(State.RUNNING, State.DRAINING):
        return None
    patience = _SECONDS_IF_NONE_EVER_RAN if len(failed) == len(tried) else _SECONDS_OTHERWISE
    if failed[0].state_since - failed[-1].state_since < patience:
        return None
    return f"The last {len(failed)} workers failed to launch. {describe_failure(failed[0])}"


def describe_failure(node: Node) -> str:
    assert node.ending
    where = f" on {node.host}" if node.host else ""
    return (
        f"Ray worker {node.node_id}{where} failed ({node.ending.cause}): {node.ending.detail}\n"
        f"{node.ending.log_tail}"
    ).strip()


def _failed_to_launch(node: Node) -> bool:
    return node.ending is not None and node.ending.cause is Cause.LAUNCH_FAILED
