"""The bodies of the job server's requests and replies."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from .nodes import Cause, State

MAX_NODES_PER_CALL = 1000
MAX_BODY_BYTES = 256 * 1024

Name = Annotated[str, Field(min_length=1, max_length=256)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class CreateNode(Request):
    group: Name
    request_id: Name
    count: int = Field(1, ge=1, le=MAX_NODES_PER_CALL)


class TerminateNode(Request):
    node_id: Name


class QueryTaskStatus(Request):
    spark_job_group_id: Name


class Empty(Request):
    pass


class Adapt(Request):
    group: Name | None = None
    minimum: int | None = None
    maximum: int | None = None
    force: bool = False


class CheckIn(Request):
    node_id: Name
    attempt: Name
    host: Name
    host_cores: int = Field(ge=1)
    wakeup_port: int = Field(ge=1, le=65535)
    ray_node_id: Name | None = None
    log_tail: str | None = None
    problems: list[str] = []  # what is amiss on a node that still runs
    spilled_bytes: int = 0
    spill_folder: str = ""
    epoch: int = 0
    executor: Annotated[tuple[Name, Name], Field(strict=False)] | None = None
    # From a agent that outlives its task. The three flags are of `epoch`.
    slot_socket: str = ""
    has_slots: bool = False
    lost_slot: bool = False
    has_queue: bool = False


class ReportExit(Request):
    node_id: Name
    attempt: Name
    cause: Cause | None  # None: the raylet left in good order, and only Ray knows why
    detail: str = ""
    exit_code: int | None = None
    log_tail: str = ""
    log_problem: str = ""
    cleared: bool = True  # False: the node is only about to go


class CreatedNode(BaseModel):
    node_id: str
    spark_job_group_id: str


class CreatedNodes(BaseModel):
    nodes: list[CreatedNode]


class TaskStatus(BaseModel):
    status: Literal["pending", "running", "terminated"]


class ListedNode(CreatedNode):
    group: str
    state: State
    host: str | None
    ray_node_id: str | None


class Listing(BaseModel):
    nodes: list[ListedNode]


class Instruction(BaseModel):
    action: Literal["wait", "run", "stop"]
    interval: float  # seconds until the next check-in
    idle_interval: float = 0.0  # the same, for a task with no news that wake-ups reach
    send_logs: bool = False
    at_once: bool = False  # with "stop": the head is going too, so tell it nothing
    epoch: int = 0  # with "run": tasks of an earlier one are to leave
    parked: bool = False


class AskCertificate(Request):
    node_id: Name
    attempt: Name
    names: list[Name] = Field(min_length=1, max_length=64)  # of its host, its own address first
    own: str | None = None  # a certificate of the user's that its host has


class Certificate(BaseModel):
    files: dict[str, str] = Field(default_factory=dict, repr=False)
    problem: str | None = None


class Done(BaseModel):
    pass
