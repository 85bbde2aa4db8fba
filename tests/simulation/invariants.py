"""What must hold. The limits are those of docs/how-it-works.md, not read from the policies."""

from collections import Counter, defaultdict

from ray_on_spark_server.nodes import JOINED, LISTED, WAITING, Cause, Slot, State
from tests.simulation.network import LATEST

_SECONDS_FOR_A_RESIZE = 5
# A late check-in, a short freeze that the driver cannot tell from a slow pass, and a few passes.
_SLACK = LATEST + 10 + 10
_SILENCE_STARTING, _SILENCE_JOINED = 64, 310
_BOOT, _MISSING_FROM_RAY, _STOPPING = 330, 15, 120
# From docs/sharing.md: new work starts in 5 s, and work that takes turns waits for one turn too.
_FIRST_WAIT, _LATER_WAIT, _NEW_WORKER = 5, 5 + 12, 12
_WAIT_THAT_OVERSUBSCRIBES = 2.0


class Violation(AssertionError):
    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


class Invariants:
    def __init__(self, world):
        self.reader = None  # the engine whose reader is running
        self.bounds = {n: (it.min_workers, it.max_workers) for n, it in world.plan.groups.items()}
        self._world = world
        self._resized_at = 0.0
        self._true_causes = defaultdict(set)
        self._forced, self._unreported = set(), set()
        self._booted, self._ended = set(), set()
        self._stopping_since = {}
        self._overfull = set()
        self._violation = None
        self._waiting_since = {}  # by engine
        self._may_oversubscribe, self._spark_seen_at = False, 0.0

    # What the model tells

    def happened(self, node_id, *causes):
        self._true_causes[node_id].update(causes)

    def report_missed(self, node_id):
        self._unreported.add(node_id)

    def note_resize(self, group, least, most, force):
        nodes = self._world.registry.nodes(group=group)
        self.bounds[group], self._resized_at = (least, most), self._world.timeline.now
        if sum(it.state in LISTED for it in nodes) > most or force:
            for node in nodes:
                self.happened(node.node_id, Cause.ASKED_FOR)
        if force:
            self._forced.update(it.node_id for it in nodes)

    def note_submission(self, node_id):
        spark = self._world.spark
        if node_id in spark.jobs:
            self._fail("a node has one Spark job at a time", node_id)

    def note_boot(self, node_id):
        self._once(self._booted, node_id, "a node boots once")

    def note_obeyed_stop(self, raylet):
        node = self._world.registry.find(raylet.node_id)
        is_excused = node.failed or node.node_id in self._forced or not node.ray_node_id
        is_excused = is_excused or node.ending.cause is Cause.CANCELLED
        has_work = raylet.is_busy or raylet.has_objects or raylet.reserved_by
        if has_work and not is_excused and not self._world.is_closing:
            self._fail("only force ends work", f"{node.node_id}: {node.ending.cause}")

    def require_reader(self, engine):
        if self.reader != engine:
            self._fail("only its reader waits on an engine", f"{engine} was called from elsewhere")

    def note_change(self, node):
        if node.state is State.STOPPING or node.node_id not in self._stopping_since:
            self._note_what_the_driver_may_conclude(node)
        if node.state is State.ENDED:
            self._once(self._ended, node.node_id, "a node ends once")
            self._world.seen["ending", node.ending.cause.value] += 1
            if node.ending.cause not in (true := self._true_causes_of(node)):
                told = f"{node.ending.cause} ({node.ending.detail})"
                self._fail(
                    "a cause is true", f"{node.node_id}: {told}, not {sorted(map(str, true))}"
                )

    # After every step

    def check(self):
        if self._violation:  # kept for here, since the code under test may swallow an exception
            raise self._violation
        world = self._world
        snapshot = world.registry.snapshot()
        self._check_bounds(snapshot)
        self._check_slots(snapshot)
        self._note_waits()
        self._check_executors(snapshot)
        if not world.frozen_driver.is_on:
            for node in snapshot.nodes:
                self._check_deadline(node)

    def check_contest(self, slots, group):
        """`slots` is what each engine computed in, on average."""
        world = self._world
        total, size = sum(it.slots for it in world.spark.hosts), world.plan.groups[group].slots
        can_start = size <= total - world.settings.reserve_for_spark
        if slots["Spark"] < total / 4 or (can_start and slots["Ray"] < total / 4):
            raise Violation("neither engine starves", f"of {total} slots they had {slots}")
        world.seen["contest", group] += 1

    def watch_waits(self, size, newcomer):
        """Returns a check to call regularly. `newcomer` is the engine whose work has just come."""
        world, since, is_first = self._world, {}, {newcomer}
        spark, total = world.spark, sum(it.slots for it in world.spark.hosts)
        slack = 3 * world.setup.pace

        def check():
            now, raylets = (
                world.timeline.now,
                [it for it in world.ray.raylets.values() if it.is_alive],
            )
            rays = sum(it.slots for it in raylets if it.is_computing)
            stands_still = {
                "Spark": spark.users_waiting_tasks() and not spark.users_tasks(),
                "Ray": world.ray.has_waiting_work() and not rays,
            }
            for engine, is_waiting in stands_still.items():
                if not is_waiting:
                    since.pop(engine, None), is_first.discard(engine)
                    continue
                bound = (_FIRST_WAIT if engine in is_first else _LATER_WAIT) + slack
                began = since.setdefault(engine, now)
                # A placement group may need one round of new workers after another.
                booted = sum(it.booted_at >= began - _NEW_WORKER for it in raylets)
                bound += (_NEW_WORKER + slack) * max(
                    booted, engine == "Ray" and world.lacks_a_worker()
                )
                if now - began > bound:
                    detail = f"{engine} has had nothing for {bound} s"
                    raise Violation("no engine waits longer than its bound", detail)
            excess = rays + spark.users_tasks() - spark.tasks_waiting_for_ray() - total
            rays_work, sparks_work, _ = world.setup.standoff
            is_all_or_nothing = "group" in rays_work or sparks_work == "barrier"
            # A share is rounded up to whole workers. Busy actors may wait for work on one more.
            if (
                excess >= total / 2 + size * (1 + (rays_work == "busy actors"))
                and not is_all_or_nothing
            ):
                raise Violation("by no more than a share", f"{excess} over {total} slots")

        return check

    def why_not_at_rest(self):
        """Nothing, once a cluster without work has its minimum, or all that Spark has room for."""
        world = self._world
        nodes, groups = world.registry.nodes(), world.plan.groups
        counts = Counter(node.group for node in nodes)
        if any(counts[group] != least for group, (least, _) in self.bounds.items()):
            return f"it has {dict(counts)} for bounds of {self.bounds}"
        room = world.spark.free_slots() - world.settings.reserve_for_spark
        for node in nodes:
            raylet = world.ray.raylets.get(node.node_id)
            works = node.state is State.RUNNING and raylet.is_alive and not raylet.death
            works = works and node.slot is Slot.HOLDING and not raylet.is_cordoned
            if not works and not (node.state in WAITING and groups[node.group].slots > room):
                return f"{node.node_id} is {node.state} and {node.slot}"
        return self.what_is_left(but={node.node_id for node in nodes})

    def what_is_left(self, but=()):
        world = self._world
        raylets = {it.node_id for it in world.ray.raylets.values() if it.is_alive}
        nodes = {it.node_id for it in world.registry.nodes()}
        left = sorted((raylets | nodes | world.spark.jobs.keys()).difference(but))
        return left and f"something is left of {left}"

    def _check_bounds(self, snapshot):
        world, rule = self._world, "no more workers than the maximum"
        has_had_time = self._seconds_since(self._resized_at) > _SECONDS_FOR_A_RESIZE
        for group, (least, most) in self.bounds.items():
            limits = snapshot.bounds.groups[group]
            if (limits.min_nodes, limits.max_nodes) != (least, most):
                raise Violation("a resize is applied whole", f"the registry has {limits}")
            if world.is_closing or (snapshot.resizes and not has_had_time):
                continue
            if (n := sum(it.group == group and it.state in LISTED for it in snapshot.nodes)) > most:
                raise Violation(rule, f"{group} has {n}, and may have {most}")
            rays_least, rays_most = world.ray.bounds.get(group, (None, 0))
            has_parked = any(it.sharing.cordon_order for it in (*snapshot.nodes, *snapshot.history))
            is_whole = rays_least == least and (
                rays_most == most or (has_parked and rays_most < most)
            )
            if has_had_time and not is_whole:
                raise Violation("a resize is applied whole", f"Ray has {world.ray.bounds}")

    def _check_slots(self, snapshot):
        spark = self._world.spark
        with_job = {it.node_id for it in snapshot.nodes if it.has_job}
        # A Spark that stands still keeps a job that it has been told to cancel.
        if orphans := spark.jobs.keys() - with_job - spark.cancelling:
            raise Violation("no slot without a node", f"the job of {sorted(orphans)}")

    def _note_waits(self):
        """Once an engine has waited, the cores may be oversubscribed until Spark is done."""
        world, now, spark = self._world, self._world.timeline.now, self._world.spark
        if spark.has_users_jobs() or not world.is_calm():
            self._spark_seen_at = now
        elif now - self._spark_seen_at > _SLACK:
            self._may_oversubscribe = False
        if self._may_oversubscribe or not spark.has_users_jobs():
            self._waiting_since = {}
            return
        waits = {"Spark": spark.users_waiting_tasks(), "Ray": world.ray.has_waiting_work()}
        self._waiting_since = {n: self._waiting_since.get(n, now) for n, it in waits.items() if it}
        longest = now - min(self._waiting_since.values(), default=now)
        is_lent = spark.tasks_waiting_for_ray() or not world.is_calm()  # or the loop cannot tell
        self._may_oversubscribe = longest >= _WAIT_THAT_OVERSUBSCRIBES or bool(is_lent)

    def _check_executors(self, snapshot):
        """A task that is killed from outside takes the slot from under whatever is running."""
        world = self._world
        staying = [it for it in snapshot.nodes if it.state is not State.STOPPING]
        agents = [it for node in staying if (it := world.agents.get(node.node_id))]
        for executor in world.spark.hosts:
            here = [it for it in agents if it.executor is executor and it.raylet.is_alive]
            rays = sum(it.raylet.slots for it in here if it.raylet.is_busy and not it.lost_a_slot)
            sparks = sum(it.node_id is None for it in executor.tasks)
            if rays + sparks > executor.slots and not self._may_oversubscribe:
                detail = f"Ray computes in {rays} and Spark in {sparks} of {executor.slots}"
                raise Violation("cores are oversubscribed only to end a wait", detail)
            # Until the driver hears of a killed task, Spark may give its slot to a new worker.
            if any(it.lost_a_slot for it in here):
                self._overfull.add(executor)
            if sum(it.raylet.slots for it in here) <= executor.slots:
                if not any(it.lost_a_slot for it in here):
                    self._overfull.discard(executor)
            elif executor not in self._overfull:
                names = [it.node_id for it in here]
                raise Violation("no more workers than an executor has room for", names)

    def _check_deadline(self, node):
        world, limits = self._world, []
        if node.state is State.STOPPING:
            limits.append((node.state_since, _STOPPING, "since it began to stop"))
        elif node.state not in WAITING:
            silence = _SILENCE_JOINED if node.state in JOINED else _SILENCE_STARTING
            raylet = world.ray.raylets.get(node.node_id)
            if not (node.state in JOINED and raylet.is_alive):
                limits.append(
                    (world.spark.tasks[node.owner].caller.silent_since, silence, "without a task")
                )
            if node.state is State.STARTING:
                limits.append((node.boot_began_at, _BOOT, "since it began to boot"))
            elif raylet.death:
                readable = max(world.ray.frozen_head.until, world.ray.unreadable_load.until)
                limits.append((max(raylet.dead_since, readable), _MISSING_FROM_RAY, "without Ray"))
        for since, limit, what in limits:
            if since is not None and (seconds := self._seconds_since(since)) > limit + _SLACK:
                detail = f"{node.node_id} is {node.state} after {seconds:.0f} s {what}"
                raise Violation("no node outstays its deadline", detail)

    def _seconds_since(self, moment):
        return self._world.timeline.now - max(moment, self._world.frozen_driver.until)

    def _note_what_the_driver_may_conclude(self, node):
        if node.state not in (State.STOPPING, State.ENDED):
            return
        world, now = self._world, self._world.timeline.now
        self._stopping_since[node.node_id] = now
        if world.is_closing:
            self.happened(node.node_id, Cause.CLOSED)
        if not node.attempts:
            self.happened(node.node_id, Cause.NO_DEMAND)
            if self._seconds_since(world.spark.user_waited_at) < 30 + _SLACK:
                self.happened(node.node_id, Cause.LENT)
        task = world.spark.tasks.get(node.owner)
        if task and now - task.caller.delivered_at >= 60:
            self.happened(node.node_id, Cause.CONTACT_LOST)
        if node.may_boot and not node.ray_node_id and now - node.boot_began_at >= _BOOT:
            self.happened(node.node_id, Cause.LAUNCH_FAILED)

    def _true_causes_of(self, node):
        true, detail = set(self._true_causes[node.node_id]), node.ending.detail
        raylet = self._world.ray.raylets.get(node.node_id)
        if node.node_id in self._unreported and raylet.death and raylet.death[1] in detail:
            true.add(Cause.CONTACT_LOST)  # all that Ray could see of it
        if node.node_id in self._unreported and raylet.death and "SIGTERM" in raylet.death[1]:
            true.add(Cause.TERMINATED)
        if (
            "unknown" in detail
            and self._world.ray.frozen_head.until > self._stopping_since[node.node_id]
        ):
            true.add(Cause.CONTACT_LOST)
        task = self._world.spark.tasks.get(node.owner)
        if task and task.executor.is_leaving:
            true.add(Cause.DECOMMISSIONED)
        if self._world.is_closing:
            true.add(Cause.CLOSED)
        return true

    def _once(self, seen, node_id, rule):
        if node_id in seen:
            self._fail(rule, node_id)
        seen.add(node_id)

    def _fail(self, rule, detail):
        self._violation = self._violation or Violation(rule, detail)
