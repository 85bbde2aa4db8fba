"""The node provider through which Ray's autoscaler starts and stops workers."""

from __future__ import annotations

import os
import time
import uuid
from collections import deque
from pathlib import Path
from typing import Any

from ray.autoscaler import tags as ray_tags
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.node_provider import NodeProvider

from ray_on_spark_server.http.client import JobServerClient, JobServerError
from ray_on_spark_server.nodes import LISTED, State
from ray_on_spark_server.registry.backoff import Backoff
from ray_on_spark_server.wire import ListedNode

from ..node.spec import HEAD, HEAD_ID_VARIABLE


class SparkNodeProvider(NodeProvider):
    """Forwards the autoscaler's calls to the job server, which has all the state.

    The autoscaler lists the nodes once per tick, and then asks about each one. Those questions are
    answered from the listing, so a tick costs one request however large the cluster is.
    """

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        # From a file, because Ray logs its whole config.
        secret = Path(provider_config["secret_file"]).read_text(encoding="utf-8")
        self._server = JobServerClient(
            provider_config["job_server_url"],
            secret,
            authority=provider_config.get("authority_file"),
        )
        self._head = ListedNode(
            node_id=HEAD,
            spark_job_group_id="",
            group=HEAD,
            state=State.RUNNING,
            host=None,
            ray_node_id=os.environ.get(HEAD_ID_VARIABLE),
        )
        self._listed = {HEAD: self._head}
        self._listed_before = self._listed
        self._never_listed: deque[ListedNode] = deque()
        self._backoff = Backoff()

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        """Raises if the job server does not answer, and never returns a partial list.

        As of Ray 2.61, autoscaler v2 treats a node that one listing omits as terminated for good.
        """
        workers = {it.node_id: it for it in self._server.query_nodes() if it.state in LISTED}
        # Each new node is listed at least once. Otherwise, if it ended before the first listing,
        # autoscaler v2 would wait ten minutes for it.
        while self._never_listed:
            node = self._never_listed.popleft()
            if node.node_id not in self._listed:
                workers.setdefault(node.node_id, node)
        self._listed_before, self._listed = self._listed, {HEAD: self._head, **workers}
        return [it for it in self._listed if tag_filters.items() <= self.node_tags(it).items()]

    def is_running(self, node_id: str) -> bool:
        return node_id in self._listed and self._listed[node_id].state is State.RUNNING

    def is_terminated(self, node_id: str) -> bool:
        return node_id not in self._listed

    def node_tags(self, node_id: str) -> dict[str, str]:
        node = self._node(node_id)
        is_up = node.state is State.RUNNING
        return {
            ray_tags.TAG_RAY_NODE_KIND: (
                ray_tags.NODE_KIND_HEAD if node_id == HEAD else ray_tags.NODE_KIND_WORKER
            ),
            ray_tags.TAG_RAY_USER_NODE_TYPE: node.group,
            ray_tags.TAG_RAY_NODE_NAME: node_id,
            # Autoscaler v1 terminates an up-to-date node whose raylet has not joined.
            ray_tags.TAG_RAY_NODE_STATUS: (
                ray_tags.STATUS_UP_TO_DATE if is_up else ray_tags.STATUS_SETTING_UP
            ),
        }

    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        """Tags follow from a node's state, so there is nothing to store."""

    def internal_ip(self, node_id: str) -> str:
        """Ray's node id, as `use_node_id_as_ip` expects. Nodes on one host share their real IP."""
        return self._node(node_id).ray_node_id or node_id

    def external_ip(self, node_id: str) -> str:
        return self.internal_ip(node_id)

    def create_node(self, node_config: dict[str, Any], tags: dict[str, str], count: int) -> None:
        time.sleep(max(0.0, self._backoff.until - time.monotonic()))
        group, attempted_at = tags[ray_tags.TAG_RAY_USER_NODE_TYPE], time.monotonic()
        try:
            created = self._server.create_node(group, count, uuid.uuid4().hex)
        except JobServerError as error:
            self._backoff.failed(time.monotonic(), attempted_at)
            raise NodeLaunchException("SparkJobServer", str(error), None) from error
        unknown: dict[str, Any] = {"state": State.QUEUED, "host": None, "ray_node_id": None}
        self._never_listed += [ListedNode(**dict(it), group=group, **unknown) for it in created]

    def terminate_node(self, node_id: str) -> None:
        self._server.terminate_node(node_id)

    def _node(self, node_id: str) -> ListedNode:
        """Another thread of the autoscaler may still be asking about the previous listing."""
        return self._listed.get(node_id) or self._listed_before[node_id]
