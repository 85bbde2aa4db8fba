"""Cluster states made by hand, for the policies and the status."""

from ray_on_spark.control.load import Load, RayNode
from ray_on_spark.control.state import (
    ClusterState,
    HeadView,
    Memory,
    Phase,
    RayView,
    Reading,
    Settings,
    SparkView,
)
from ray_on_spark.control.timings import Timings
from ray_on_spark.sizing.plan import first_bounds
from ray_on_spark_server.nodes import Heartbeat, Node, NodeJob, Sharing, State
from ray_on_spark_server.registry.snapshot import Snapshot
from ray_on_spark_server.spark.jobs import SparkLoad
from tests.support.plans import plan_for

NOW = 1000.0
PLAN = plan_for(min_workers=0, max_workers=2, cpus=1)
QUIET_SPARK = SparkLoad(total_slots=8, running_tasks=0, waiting_tasks=0, busy=False)


def worker(state, number=1, since=NOW, group="worker", heard_at=NOW, sharing=None, **facts):
    """`sharing` has fields of `Sharing`, and `facts` has fields of `Node`."""
    usual = {"heartbeat": Heartbeat(heard_at, 2.0), "sharing": Sharing(**sharing or {})}
    if state is not State.HELD:
        usual["job"] = NodeJob(epoch=0)
    if state not in (State.HELD, State.QUEUED):
        usual |= {"attempts": {"7": ("", 9)}, "boot_began_at": since}
    if state in (State.RUNNING, State.DRAINING, State.STOPPING):
        usual["ray_node_id"] = f"ray-{number}"
    return Node(f"{group}-{number}", group, f"job-{number}", 0.0, since, state, **usual | facts)


def load_of(*idle_seconds):
    """Of the workers numbered from 1."""
    return Load(
        {
            f"ray-{number}": RayNode({"CPU": 1}, {"CPU": 1 if idle else 0}, idle, {})
            for number, idle in enumerate(idle_seconds, 1)
        }
    )


def state_of(
    *nodes,
    load=None,
    ray=None,
    spark=None,
    registry=None,
    plan=PLAN,
    phase=Phase.RUNNING,
    timers=None,
    awake_since=0.0,
    **settings,
):
    """Without `load` or `ray`, Ray's load has never been read.

    `timers` has when each was started, by a `Timer` or by a `Timer` and its subject.
    """
    bounds = first_bounds(plan)
    return ClusterState(
        NOW,
        phase,
        Settings("name", "v2", plan, **settings),
        registry or Snapshot(nodes, (), bounds, (), dict.fromkeys(plan.groups, 0.0)),
        ray or RayView(Reading(load, NOW if load else 0.0)),
        spark or SparkView(Reading(QUIET_SPARK, NOW)),
        HeadView(),
        Memory({}, awake_since, {_with_subject(key): at for key, at in (timers or {}).items()}),
        Timings(),
    )


def _with_subject(timer):
    return timer if isinstance(timer, tuple) else (timer, None)
