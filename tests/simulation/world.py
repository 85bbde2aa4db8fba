"""Plays one history, with the driver's real parts wired to the model of Spark and Ray."""

import functools
from collections import Counter
from dataclasses import dataclass

from ray_on_spark.control.loop import Loop, Observer
from ray_on_spark.control.policies.failures import needs_diagnosis
from ray_on_spark.control.ray_client import RayReader
from ray_on_spark.control.spark_client import SparkReader
from ray_on_spark.control.state import Phase, Settings
from ray_on_spark.sizing.plan import ClusterPlan, GroupPlan, NodeShape, first_bounds
from ray_on_spark_server.nodes import WAITING, Cause, State
from ray_on_spark_server.registry.registry import Registry
from tests.simulation.invariants import Invariants, Violation
from tests.simulation.network import LATEST, Network
from tests.simulation.ray import Ray
from tests.simulation.spark import Spark
from tests.simulation.timeline import Outage, Timeline

OUTAGES = ("network", "network", "head", "load", "autoscaler", "driver", "Spark")
TRAPS = ("the next task hangs", "the next boot hangs")
_OF_EXECUTORS = {
    "machine lost": (True, 1),
    "machine cut off": (True, 120),
    "executor killed": (False, 1),
}
_OF_RAYLETS = {"raylet killed": None, "raylet suspended": 70, "raylet paused": 12}
NODE_FAULTS = (
    *_OF_EXECUTORS,
    *_OF_RAYLETS,
    "decommissioned",
    "task killed",
    "job cancelled",
    "all jobs cancelled",
)
_IDLE_TIMEOUTS = {"a": 6, "b": 12, "wide": 12}
_SECONDS_OF_A_FAILED_CALL = 8
_SECONDS_TO_COME_TO_REST = 1500
_SECONDS_TO_CLOSE = 30
_SECONDS_OF_A_CONTEST = 40
_FOR_EVER = 9999
RAYS_WORK = ("idle actors", "busy actors", "empty group", "busy group", "long tasks", "one task")
RAYS_WORK += ("sleeping tasks",)
SPARKS_WORK = ("query", "long tasks", "barrier", "waits for Ray", "waits for Ray and says so")
SPARKS_WORK += ("one long task",)


@dataclass(frozen=True)
class Setup:
    groups: tuple[str, ...]
    minimum: int
    executors: int
    slots_each: int
    autoscaler: str
    reserve_for_spark: int
    pace: float  # seconds between readings, which a large cluster stretches to three
    can_park: bool
    ends_in_a_contest: bool
    in_containers: bool
    is_fair: bool
    can_add_cores: bool
    standoff: tuple[str, str, bool] | None  # Ray's work, Spark's, and whether Ray's comes first


class Thread:
    """A `Repeater` on the fake clock."""

    def __init__(self, world, work, period, delay=lambda: 0):
        self._world, self._work, self._period, self._delay = world, work, period, delay
        self._round, self._is_woken, self._rest = 0, False, period
        self.wake()

    def wake(self):
        if not self._is_woken:
            self._is_woken = True
            self._run_after(self._world.random.uniform(0.001, 0.05))

    def soon(self, seconds):
        # The lower limit stands for the cost of reading a large cluster.
        self._rest = min(max(seconds, self._period / 4), self._period)

    def _run_after(self, seconds):
        self._round += 1
        run = functools.partial(self._run, self._round)
        self._world.timeline.after(seconds, run, self._world.frozen_driver)

    def _run(self, number, has_waited=False):
        if number != self._round:
            return
        if not has_waited and (delay := self._delay()):
            self._is_woken = True  # it is blocked in a call, so a wake-up has no effect
            run = functools.partial(self._run, number, has_waited=True)
            self._world.timeline.after(delay, run, self._world.frozen_driver)
            return
        self._is_woken, self._rest = False, self._period
        self._work()
        if not self._is_woken:
            self._run_after(self._rest)


class World:
    """A simulated cluster.

    An *outage* stops one part for a time. A *strike* is a fault aimed at a node in a chosen state.
    A *trap* makes the next task or boot hang. In a *contest*, both engines want all slots.
    In a *standoff*, one engine has work that does not end when the other's comes.
    """

    def __init__(self, setup, random, seen):
        self.random, self.seen = random, seen
        self.is_closing = False
        self.agents = {}  # by node id
        self.setup = setup
        self.plan = _plan(setup)
        self.settings = Settings(
            "name", setup.autoscaler, self.plan, reserve_for_spark=setup.reserve_for_spark
        )
        self.timeline = clock = Timeline()
        self.frozen_driver = Outage(clock)
        self.network = Network(clock, random, self.frozen_driver, seen)
        self.invariants = Invariants(self)
        self.spark, self.ray = Spark(self, setup), Ray(self)
        self._pace, self._strikes, self._traps = setup.pace, [], []

        loop_thread = Thread(self, lambda: self.loop.step(), setup.pace + 0.25)
        ray_thread = Thread(self, lambda: self._read("Ray", ray), setup.pace, self._wait_for_head)
        spark_thread = Thread(
            self, lambda: self._read("Spark", spark), setup.pace, self._wait_for_spark
        )
        self.spark.on_stage_event = spark_thread.wake
        wake = loop_thread.wake
        self.registry = Registry(
            "id",
            first_bounds(self.plan),
            wake_task=lambda it: self.network.datagram(self.spark.tasks[str(it[1])].caller.wake),
            wake_loop=wake,
            on_change=self._on_change,
            on_handover=self._on_handover,
            needs_diagnosis=needs_diagnosis if setup.in_containers else lambda *_: False,
            clock=clock,
        )
        ray = RayReader(self.ray, self.registry, self._tell, ray_thread, wake, clock)
        spark = SparkReader(self.spark, lambda: None, spark_thread, wake, clock)
        self.observer = Observer(self.settings, self.registry, self.ray, ray, spark, clock)
        self.observer.enter_phase(Phase.RUNNING)
        self.loop = Loop(
            self.observer,
            self.registry,
            ray,
            spark,
            self.spark,
            self.ray.publish,
            self._tell,
            lambda cluster: None,
            lambda why, failed: self._close(),
        )
        self._tick_ray()

    def play(self, steps):
        for step in steps:
            self._run_for(step.after)
            getattr(self, step.method)(*step.arguments)
            self.invariants.check()
        self._stop_the_faults()
        if not self.is_closing:
            self._run_until(
                "it reaches its bounds", self._why_not_at_rest, _SECONDS_TO_COME_TO_REST
            )
        if self.setup.ends_in_a_contest and not self.is_closing:
            self._hold_a_contest()
        elif self.setup.standoff and not self.is_closing:
            self._hold_a_standoff(*self.setup.standoff)
        self._close()
        self._run_until("close leaves nothing", self.invariants.what_is_left, _SECONDS_TO_CLOSE)

    # The steps of a history

    def wait(self):
        """Does nothing. It lets time pass before the faults stop."""

    def resize(self, group, least, most, force):
        def call():
            if not self.is_closing:
                self.invariants.note_resize(group, least, most, force)
                self.registry.resize(group, least, most, force)

        self.timeline.after(0, call, self.frozen_driver)

    def set_work(self, group, tasks, are_short=False):
        self.ray.work[group], self.ray.has_short_tasks = tasks, are_short

    def keep_objects(self, keep):
        self.ray.keep_objects(keep)

    def reserve(self, group, kind, count, is_busy):
        self.ray.reserve(group, kind, count)
        self.ray.are_actors_busy = is_busy
        for agent in self.agents.values():
            agent.measure_soon()

    def run_spark_job(self, tasks, seconds, pool="default"):
        self.spark.run_users_job(tasks, seconds, pool=pool)

    def run_barrier_stage(self, tasks, seconds):
        self.spark.run_users_job(tasks, seconds, is_barrier=True)

    def run_job_that_waits_for_ray(self, tasks, group, says_so):
        self.spark.run_users_job(tasks, 0.1, waits_for=group, says_so=says_so)

    def strike(self, fault, state):
        """Aims the fault at the first node that is in that state, now or later."""
        self._strikes.append((fault, state))
        self._carry_out_strikes()

    def outage(self, of, seconds):
        self.seen["outage", of] += 1
        self._outages()[of].begin(seconds)

    def set_trap(self, trap):
        self._traps.append(trap)

    # For the model

    def take_trap(self, trap):
        if is_set := trap in self._traps:
            self._traps.remove(trap)
        return is_set

    def is_calm(self):
        return not any(it.is_on for it in self._outages().values())

    def lacks_a_worker(self):
        """Whether Ray's work needs more workers than there are."""
        return any(it.state in (*WAITING, State.STARTING) for it in self.registry.nodes())

    def rays_idle_timeout(self, group):
        groups = self.plan.groups if self.settings.autoscaler == "v1" else [group]
        return max(_IDLE_TIMEOUTS[it] for it in groups)

    def _outages(self):
        return {
            "network": self.network.trouble,
            "head": self.ray.frozen_head,
            "load": self.ray.unreadable_load,
            "autoscaler": self.ray.dead_autoscaler,
            "driver": self.frozen_driver,
            "Spark": self.spark.pause,
        }

    def _on_change(self, node):
        self.invariants.note_change(node)
        self._strike_soon()

    def _strike_soon(self):
        if self._strikes:
            self.timeline.after(self.random.choice([0.001, 0.08, 0.5, 2]), self._carry_out_strikes)

    def _carry_out_strikes(self):
        for fault, state in list(self._strikes):
            nodes = [it for it in self.registry.nodes() if state in (it.state, it.slot)]
            if any(self._hit(node.node_id, fault) for node in nodes):
                self._strikes.remove((fault, state))
                self.seen[fault, state] += 1

    def _hit(self, node_id, fault):
        """False if nothing of the node is there to be hit."""
        spark, agent = self.spark, self.agents.get(node_id)
        tasks = [
            it
            for executor in spark.hosts
            for it in executor.tasks
            if it.node_id == node_id and it.silent_since is None
        ]
        alive = [*([agent] if agent and agent.silent_since is None else []), *tasks]
        if not alive:
            return False
        if fault in _OF_EXECUTORS:
            spark.lose_executor(alive[0].executor, *_OF_EXECUTORS[fault])
        elif fault == "decommissioned":
            spark.decommission(alive[0].executor)
        elif fault in _OF_RAYLETS and agent:
            seconds = _OF_RAYLETS[fault]
            agent.raylet.suspend(seconds) if seconds else agent.raylet.crash()
        elif fault == "task killed" and tasks:
            spark.kill_task(tasks[0])
        elif fault == "job cancelled":
            self.invariants.happened(node_id, Cause.CANCELLED, Cause.TASK_KILLED)
            spark.cancel_job(node_id)
        elif fault == "all jobs cancelled":
            spark.cancel_all_jobs()
        return True

    def _on_handover(self, before, node):
        self.seen["slots", f"{before.slot} to {node.slot}"] += 1
        self._strike_soon()

    def _tick_ray(self):
        self.ray.tick()
        self.timeline.after(self._pace, self._tick_ray, self.ray.frozen_head)

    def _read(self, engine, reader):
        self.invariants.reader = engine
        reader.poll()
        self.invariants.reader = None

    def _wait_for_head(self):
        frozen = self.ray.frozen_head
        return frozen.is_on and min(_SECONDS_OF_A_FAILED_CALL, frozen.until - self.timeline.now)

    def _wait_for_spark(self):
        return self.spark.pause.is_on and self.spark.pause.until - self.timeline.now

    def _tell(self, kind, message):
        self.seen["event", kind] += 1

    def _stop_the_faults(self):
        self._strikes.clear()
        self._traps.clear()
        calm = max(self.timeline.now, *(it.until for it in self._outages().values()))
        if self.network.trouble.until:
            calm = max(calm, self.network.trouble.until + LATEST)
        self._run_for(calm - self.timeline.now)
        self.spark.cancel_users_jobs()
        self.ray.end_all_work()
        self.ray.keep_objects(False)

    def _hold_a_contest(self):
        """Both engines get long queues of one-second tasks, and either may come first."""
        group = self._keep_one_group(least=0)
        starts = [
            lambda: self.set_work(group, 99, True),
            lambda: self.run_spark_job(999, 1, pool="a notebook's"),
        ]
        for start in self.random.sample(starts, 2):
            start()
            self._run_for(15)
        times = Counter()
        for _ in range(_SECONDS_OF_A_CONTEST):
            self._run_for(1)
            busy = (it for it in self.ray.raylets.values() if it.is_busy)
            times["Ray"] += sum(it.slots for it in busy if it.agent.has_slots)
            times["Spark"] += self.spark.users_tasks()
        self.invariants.check_contest(
            {n: it / _SECONDS_OF_A_CONTEST for n, it in times.items()}, group
        )

    def _hold_a_standoff(self, rays_work, sparks_work, is_ray_first):
        group = self._keep_one_group(least=self.random.choice([0, 3]))
        slots = sum(it.slots for it in self.spark.hosts)
        size = self.plan.groups[group].slots
        if not (workers := min(3, (slots - self.settings.reserve_for_spark) // size)):
            return
        if not self.setup.can_add_cores:  # no worker can then start while Spark is full
            self.resize(group, 3, 3, False)
            self._run_for(40)

        def start_ray():
            if "task" in rays_work:
                self.ray.do_tasks_sleep = "sleeping" in rays_work
                self.set_work(group, 1 if rays_work == "one task" else 99)
            else:
                kind = "actor" if "actors" in rays_work else "placement group"
                # Where Spark's tasks wait for Ray's, one worker is left for those.
                self.reserve(group, kind, workers - ("waits" in sparks_work), "busy" in rays_work)

        def start_spark():
            if sparks_work == "barrier":
                self.run_barrier_stage(slots, _FOR_EVER)
            elif sparks_work == "one long task":
                self.run_spark_job(1, _FOR_EVER, "mine")
            elif "waits" in sparks_work:
                self.run_job_that_waits_for_ray(99 * slots, group, "says so" in sparks_work)
            else:
                self.run_spark_job(*(99, 1) if sparks_work == "query" else (99, _FOR_EVER), "mine")

        first, second = (start_ray, start_spark) if is_ray_first else (start_spark, start_ray)
        first()
        self._run_for(self.random.uniform(25, 40))
        second()
        watch = self.invariants.watch_waits(size, "Spark" if is_ray_first else "Ray")
        for _ in range(4 * _SECONDS_OF_A_CONTEST):
            self._run_for(0.25)
            watch()
        self.seen["standoff", rays_work] += 1
        self.seen["standoff", sparks_work] += 1

    def _keep_one_group(self, least):
        group = self.random.choice(list(self.plan.groups))
        for name in self.plan.groups:
            self.resize(name, least * (name == group), 3 * (name == group), False)
        while any(it.is_lost or it.is_leaving for it in self.spark.hosts):
            self._run_for(5)
        self._run_for(40 if least else 20)
        return group

    def _why_not_at_rest(self):
        return not self.is_closing and self.invariants.why_not_at_rest()

    def _close(self):
        self.is_closing = True
        self.observer.enter_phase(Phase.CLOSING)
        self.registry.stop_all(at_once=True)

    def _run_for(self, seconds):
        self.timeline.run(self.timeline.now + seconds, self.invariants.check)

    def _run_until(self, rule, why_not, seconds):
        deadline = self.timeline.now + seconds
        while why := why_not():
            if self.timeline.now > deadline:
                raise Violation(rule, f"after {seconds} s of calm, {why}")
            self._run_for(2)


def _plan(setup):
    def group(name):
        tasks = 2 if name == "wide" else 1
        shape = NodeShape(1, 0, 0, 0, {name: 1}, {})
        least = setup.minimum if name == "a" else 0
        sharing = {"footprint": (tasks / setup.slots_each,), "outlives_task": setup.can_park}
        return GroupPlan(shape, least, 3, _IDLE_TIMEOUTS[name], tasks, tasks, None, **sharing)

    groups = {name: group(name) for name in setup.groups}
    return ClusterPlan(NodeShape(0, 0, 0, 0, {}, {}), groups, None, None, (), ())
