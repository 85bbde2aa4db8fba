"""Cluster states in which both engines have work, and what the policies decide in them."""

from ray_on_spark.autoscaler.request import Request
from ray_on_spark.control.load import Load, RayNode
from ray_on_spark.control.policies import decide
from ray_on_spark.control.state import Reading, SparkView, Timer
from ray_on_spark_server.nodes import Claim, NodeJob, Slot, State
from ray_on_spark_server.spark.jobs import SparkLoad
from tests.support.cluster_states import NOW, state_of, worker
from tests.support.plans import plan_for

NARROW = plan_for(min_workers=0, max_workers=8, cpus=1)
WIDE = plan_for(min_workers=0, max_workers=2, cpus=4)
ONE_CPU = Request((("CPU", 1),))


def node(number, slot=Slot.HOLDING, executor=("host", "1"), claim=None, **sharing):
    facts, usual = {"job": NodeJob(claim or Claim(), 0)}, {"socket": "it", "slot": slot}
    if slot is Slot.PARKED:
        facts = {"epoch": 1, "job": NodeJob()}
        usual |= {"got_epoch": 0, "cordon_order": 1}
    return worker(State.RUNNING, number, executor=executor, sharing=usual | sharing, **facts)


def situation(*nodes, busy=(), empty=(), spark=(4, 0, 0), demand=0, groups=(), plan=NARROW, **rest):
    """`spark` is its slots, running and waiting tasks. Workers hold objects unless `empty`."""
    cpus = plan.groups["worker"].shape.cpus
    ray_nodes = {
        f"ray-{n}": RayNode({"CPU": cpus}, {"CPU": cpus * (n not in busy)}, 99 * (n in empty), {})
        for n in range(1, len(nodes) + 1)
    }
    load = Load(ray_nodes, {ONE_CPU: demand} if demand else {}, list(groups))
    spark_load = SparkLoad(
        *spark,
        busy=any(spark[1:]),
        can_add_cores=rest.pop("can_add", False),
        **rest.pop("spark_facts", {}),
    )
    view = SparkView(Reading(spark_load, NOW), ranked=frozenset(rest.pop("ranked", ())))
    timers = {(Timer.WORKER_NOT_COMPUTING, it.node_id): 0.0 for it in nodes} | rest.pop(
        "timers", {}
    )
    return state_of(*nodes, load=load, spark=view, plan=plan, timers=timers, **rest)


def decided(kind, cluster):
    return [it for it in decide(cluster) if isinstance(it, kind)]


def count(kind, cluster):
    return len(decided(kind, cluster))
