"""The job server's HTTP client, for Ray's node provider and for `attach`."""

from __future__ import annotations

from typing import Any, Literal, TypeVar

import requests
from pydantic import BaseModel, RootModel

from .. import wire

_Reply = TypeVar("_Reply", bound=BaseModel)


class JobServerError(Exception):
    """The server refused a call, or did not answer."""

    def __init__(self, message: str, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused


class JobServerClient:
    def __init__(
        self, url: str, secret: str, timeout: float = 10.0, authority: str | None = None
    ) -> None:
        """`authority` is the path of the CA certificate with which to verify an HTTPS server."""
        self._authority = authority
        self._url = url
        self._secret = secret
        self._timeout = timeout

    def create_node(self, group: str, count: int, request_id: str) -> list[wire.CreatedNode]:
        call = wire.CreateNode(group=group, count=count, request_id=request_id)
        return self._post("create_node", call, wire.CreatedNodes).nodes

    def terminate_node(self, node_id: str) -> None:
        self._post("terminate_node", wire.TerminateNode(node_id=node_id), wire.Done)

    def query_task_status(self, spark_job_group_id: str) -> str:
        call = wire.QueryTaskStatus(spark_job_group_id=spark_job_group_id)
        return self._post("query_task_status", call, wire.TaskStatus).status

    def query_nodes(self) -> list[wire.ListedNode]:
        return self._post("query_nodes", wire.Empty(), wire.Listing).nodes

    def ask(self, question: Literal["status", "usage", "events", "logs", "close"]) -> Any:
        return self._post(question, wire.Empty(), RootModel[Any]).root

    def adapt(self, call: wire.Adapt) -> None:
        self._post("adapt", call, wire.Done)

    def _post(self, route: str, call: wire.Request, reply: type[_Reply]) -> _Reply:
        try:
            with requests.Session() as session:
                session.trust_env = False  # no proxy may see the secret, nor .netrc replace it
                response = session.post(
                    f"{self._url}/{route}",
                    json=call.model_dump(),
                    headers={"Authorization": f"Bearer {self._secret}"},
                    timeout=self._timeout,
                    verify=self._authority or True,
                )
        except OSError as error:  # also raised if the CA certificate's file has gone
            raise JobServerError(f"No answer from the job server at {self._url}: {error}") from None
        if response.status_code == 409:
            raise JobServerError(response.json()["error"], refused=True)
        if not response.ok:
            raise JobServerError(
                f"The job server answered /{route} with {response.status_code}: "
                f"{response.text.strip()}"
            )
        return reply.model_validate_json(response.content)
