"""Ray: raylets, the GCS behind the head's proxy, and the autoscaler behind our provider."""

import contextlib
import itertools

from ray_on_spark.control.ray_client import HeadUnavailable
from ray_on_spark.control.state import HeadView
from ray_on_spark.node.head import cordons
from ray_on_spark_server.nodes import LISTED, Cause, Node
from ray_on_spark_server.registry.bounds import Refused
from tests.simulation.timeline import Outage

_HEAD = HeadView(Node("head", "head", "", 0, 0))
_FAILED_HEALTH_CHECK = ("UNEXPECTED_TERMINATION", "health check failed")
_SECONDS_TO_NOTICE_A_DEATH = 5
_SECONDS_TO_NOTICE_SILENCE = 55


class Raylet:
    def __init__(self, world, agent):
        self.node_id = agent.node_id
        self.group = agent.node_id.partition("-")[0]
        self.ray_node_id = f"ray-{agent.node_id}"
        self.is_alive = True
        self.has_joined = self.is_busy = self.has_objects = False
        self.reserved_by = None  # "actor" or "placement group"
        self.then = None  # called when its task has ended
        self.slots = world.plan.groups[self.group].slots
        self.order = self.answer = None  # of its cordon
        self.is_cordoned = False
        self.idle_since, self.booted_at = 0.0, world.timeline.now
        self.drain = None
        self.death = self.dead_since = None  # as the GCS has it
        self.suspension = Outage(world.timeline)
        self._world = world
        self.agent = agent

    @property
    def is_computing(self):
        return self.is_busy or self.computes_in_reservation

    @property
    def uses_cpu_time(self):
        return self.is_computing and not self._world.ray.do_tasks_sleep

    @property
    def computes_in_reservation(self):
        return bool(self.is_alive and self.reserved_by and self._world.ray.are_actors_busy)

    @property
    def can_take_work(self):
        is_up = self.is_alive and not self.suspension.is_on
        return is_up and not (self.is_busy or self.reserved_by or self.drain or self.is_cordoned)

    def release(self):
        self.reserved_by, self.idle_since = None, self._world.timeline.now
        self._answer_if_clear()
        self.leave_if_drained()

    def join(self):
        if self.is_alive:
            self.has_joined, self.idle_since = True, self._world.timeline.now
            self._world.timeline.after(0.3, lambda: self.is_alive and self.agent.raylet_is_up())

    def crash(self):
        if self.is_alive:
            is_up = self._world.timeline.now - self.idle_since > 0.3 and self.has_joined
            cause = Cause.CRASHED if is_up else Cause.LAUNCH_FAILED
            self._world.invariants.happened(self.node_id, cause)
            self.vanish()
            self.agent.raylet_exited(cause)

    def vanish(self):
        if self.is_alive:
            self.is_alive = self.is_busy = False
            self._tell_gcs(_FAILED_HEALTH_CHECK, _SECONDS_TO_NOTICE_A_DEATH)

    def terminate(self):
        if not self.suspension.is_on:
            self._exit(("EXPECTED_TERMINATION", "received SIGTERM"))

    def suspend(self, seconds):
        def give_up_on_it():
            if self.suspension.is_on and self.has_joined:
                self._world.invariants.happened(self.node_id, Cause.CONTACT_LOST)
                self._tell_gcs(_FAILED_HEALTH_CHECK, 0)

        self.suspension.begin(seconds)
        self._world.timeline.after(_SECONDS_TO_NOTICE_SILENCE, give_up_on_it)

    def ask_to_drain(self, only_if_idle, why, answer):
        def decide():
            accepted = not (self.is_alive and only_if_idle and not self._is_idle_to_ray())
            if accepted and self.is_alive and not self.drain:
                reason = "IDLE" if only_if_idle else "PREEMPTED"
                self.drain = (f"AUTOSCALER_DRAIN_{reason}", why)
                self.leave_if_drained()
            if accepted and why in (Cause.IDLE, Cause.LENT) and self.drain:  # two may ask at once
                self._world.invariants.happened(self.node_id, Cause(why))
            answer(accepted)

        self._world.timeline.after(0.01, decide, self.suspension)

    def leave_if_drained(self):
        if self.drain and self._is_idle_to_ray():
            self._exit(self.drain)

    def end_task(self):
        if self.is_busy:
            self.is_busy, self.idle_since = False, self._world.timeline.now
            then, self.then = self.then, None
            if then:
                then()
            self._answer_if_clear()
            self.leave_if_drained()

    def follow(self, order):
        if order != self.order:
            self.order = order
            self._world.timeline.after(0.005, self._apply_cordon_order, self.suspension)

    def _apply_cordon_order(self):
        if not self.is_alive:
            return
        if self.order is None:
            self.is_cordoned, self.idle_since = False, self._world.timeline.now
            self.leave_if_drained()
            self._world.ray.place_work()
        elif self.is_busy and self.order[1] == cordons.IF_IDLE:
            self.answer = (self.order[0], cordons.REFUSED, "", False)
        else:
            self.is_cordoned = not self.order[2]
            self.answer = (self.order[0], cordons.CLOSING, "", False)
            self._answer_if_clear()
            self._world.ray.place_work()
            if self.is_busy and self.is_cordoned and self._world.ray.has_short_tasks:
                self._world.timeline.after(self._world.random.random(), self.end_task)

    def _answer_if_clear(self):
        if self.is_cordoned and self.order and not self.is_busy:
            state = cordons.RESERVED if self.reserved_by else cordons.CLEAR
            self.answer = (self.order[0], state, self.reserved_by or "", False)
            node = self._world.registry.find(self.node_id)
            if node and node.is_parked:  # any other cordon may be about to be taken back
                self.agent.lost_a_slot = False

    def latest_answer(self):
        """An open cordon gives no final answer, and goes on saying what is there."""
        if self.answer and self.order and self.order[2] and not self.is_cordoned:
            state = cordons.RESERVED if self.reserved_by and not self.is_busy else cordons.CLOSING
            return self.order[0], state, self.reserved_by or "", False
        return self.answer

    def _is_idle_to_ray(self):
        return not (self.is_busy or self.has_objects or self.reserved_by or self.is_cordoned)

    def _exit(self, death):
        if self.is_alive:
            self.is_alive = self.is_busy = False
            self._tell_gcs(death, 0.01)
            self.agent.raylet_exited(None if self.has_joined else Cause.LAUNCH_FAILED)

    def _tell_gcs(self, death, seconds):
        def note():
            if self.has_joined and not self.death:
                self.death, self.dead_since = death, self._world.timeline.now

        self._world.timeline.after(seconds, note, self._world.ray.frozen_head)


class Ray:
    def __init__(self, world):
        self.frozen_head = Outage(world.timeline)
        self.unreadable_load = Outage(world.timeline)
        self.dead_autoscaler = Outage(world.timeline)
        self.bounds = {}
        self.work = dict.fromkeys(world.plan.groups, 0)  # tasks that run until told otherwise
        self.has_short_tasks = False  # each is followed at once by another
        self.are_actors_busy = self.do_tasks_sleep = False  # also the tasks in placement groups
        self._reservations = {}  # by group: their kind, and how many are wanted
        self._calls = []  # for each task that a Spark task waits for: its group, and what follows
        self.raylets = {}
        self._last_cordon_call = -1
        self._world = world
        self._drain_answers = []
        self._requests = itertools.count()
        self._calls_under_way = set()

    def boot(self, agent):
        world = self._world
        world.invariants.note_boot(agent.node_id)
        self.raylets[agent.node_id] = raylet = Raylet(world, agent)
        if world.take_trap("the next boot hangs"):
            world.invariants.happened(agent.node_id, Cause.LAUNCH_FAILED)
        else:
            world.timeline.after(world.random.uniform(1, 6), raylet.join, self.frozen_head)
        return raylet

    # As the driver sees it

    def view(self):
        return _HEAD

    def publish(self, bounds):
        self.bounds = bounds

    def poll(self, drains, deaths_of, cordon_call):
        world = self._world
        world.invariants.require_reader("Ray")
        if self.frozen_head.is_on:
            if world.random.random() < 0.5:  # the call waits in the socket, and is made later
                world.timeline.after(0, lambda: self._start_drains(drains), self.frozen_head)
                late = world.random.uniform(0, 9)
                world.timeline.after(late, lambda: self._follow(*cordon_call), self.frozen_head)
            raise HeadUnavailable("No reply.")
        facts = {"drain_answers": self._drain_answers, "broken_parts": {}, "autoscaler_deaths": []}
        facts |= {"has_cordons": True, "cordon_answers": {}}
        self._drain_answers = []
        self._start_drains(drains)
        deaths = {it: (it in self.raylets and self.raylets[it].death) or None for it in deaths_of}
        if self.unreadable_load.is_on:
            return facts | {"deaths": deaths, "load": None, "error": "No load."}
        self._follow(*cordon_call)
        facts["cordon_answers"] = {it.ray_node_id: it.latest_answer() for it in self._members()}
        return facts | {"deaths": deaths, "load": self._load(), "error": ""}

    # What happens in it

    def tick(self):
        self.place_work()
        if not self.dead_autoscaler.is_on and not self._world.frozen_driver.is_on:
            listed = [it for it in self._world.registry.listing() if it["state"] in LISTED]
            for group, (least, most) in self.bounds.items():
                self._scale(
                    group, [it["node_id"] for it in listed if it["group"] == group], least, most
                )

    def _members(self, group=None):
        return [
            it
            for it in self.raylets.values()
            if it.has_joined and not it.death and group in (None, it.group)
        ]

    def reserve(self, group, kind, count):
        """Each actor or bundle takes a whole worker. Those of one placement group come at once."""
        self._reservations[group] = kind, count
        for raylet in [it for it in self._members(group) if it.reserved_by][count:]:
            raylet.release()

    def call(self, group, then):
        self._calls.append((group, then))
        self.place_work()

    def end_all_work(self):
        self.work, self._calls = dict.fromkeys(self.work, 0), []
        self.are_actors_busy = self.do_tasks_sleep = False
        for group in self.work:
            self.reserve(group, None, 0)

    def has_waiting_work(self):
        return any(self._pending(it) or self._pending_bundles(it) for it in self.work)

    def _unreserved(self, group, kind):
        wanted_kind, count = self._reservations.get(group, (None, 0))
        there = sum(bool(it.reserved_by) for it in self._members(group))
        return max(0, count - there) if kind == wanted_kind else 0

    def _pending_bundles(self, group):
        return self._unreserved(group, "placement group")

    def _pending(self, group):
        running = sum(it.is_busy and not it.then for it in self._members(group))
        calls = sum(it == group for it, _ in self._calls)
        return max(0, self.work[group] - running) + calls + self._unreserved(group, "actor")

    def place_work(self):
        for group, wanted in self.work.items():
            members = self._members(group)
            self._place_reservations_and_calls(group, members)
            missing = wanted - sum(it.is_busy and not it.then for it in members)
            for raylet in members:
                if not missing or not raylet.is_alive or raylet.suspension.is_on:
                    continue
                if missing > 0 and raylet.can_take_work:
                    raylet.is_busy, missing = True, missing - 1
                elif missing < 0 and raylet.is_busy and not raylet.then:
                    missing += 1
                    raylet.end_task()

    def _place_reservations_and_calls(self, group, members):
        free = [it for it in members if it.can_take_work]
        for kind in ("actor", "placement group"):
            count = self._unreserved(group, kind)
            for _ in range(min(count, len(free)) if kind == "actor" or count <= len(free) else 0):
                free.pop().reserved_by = kind
        for call, raylet in zip([it for it in self._calls if it[0] == group], free, strict=False):
            self._calls.remove(call)
            raylet.is_busy, raylet.then = True, call[1]
            self._world.timeline.after(0.3, lambda it=raylet: it.then and it.end_task())

    def keep_objects(self, keep):
        """On every worker that is there now, or on none."""
        for raylet in self._members():
            if raylet.has_objects != keep and raylet.is_alive and not (keep and raylet.drain):
                raylet.has_objects, raylet.idle_since = keep, self._world.timeline.now
                raylet.leave_if_drained()

    def _follow(self, number, orders):
        if number > self._last_cordon_call:
            self._last_cordon_call = number
            for raylet in self._members():
                raylet.follow(orders.get(raylet.ray_node_id))

    def _idle_seconds(self, raylet):
        is_in_use = raylet.is_busy or raylet.has_objects or raylet.reserved_by
        return 0.0 if is_in_use else self._world.timeline.now - raylet.idle_since

    def _load(self):
        def node(raylet):
            total = {raylet.group: 1, "CPU": 1}
            free = {} if raylet.is_busy or raylet.reserved_by else total
            idle = self._idle_seconds(raylet)
            return {"total": total, "available": free, "idle_seconds": idle, "labels": {}}

        def requests(group, count):
            return [{"resources": {group: 1, "CPU": 1}, "count": count, "labels": []}] * bool(count)

        bundles = (requests(it, self._pending_bundles(it)) for it in self.work)
        return {
            "nodes": {it.ray_node_id: node(it) for it in self._members()},
            "requests": [it for group in self.work for it in requests(group, self._pending(group))],
            "placement_groups": [{"strategy": "PACK", "bundles": it} for it in bundles if it],
            "constraints": [],
        }

    def _start_drains(self, drains):
        for node_id, _, only_if_idle, why in drains:

            def answer(accepted, asked=(node_id, only_if_idle)):
                self._drain_answers.append((*asked, accepted))

            self.raylets[node_id].ask_to_drain(only_if_idle, why, answer)

    def _scale(self, group, listed, least, most):
        registry, raylets = self._world.registry, self.raylets
        # Above its maximum, Ray ends first the nodes that have not joined.
        listed.sort(key=lambda it: it not in raylets or not raylets[it].has_joined)
        for node_id in listed[most:]:
            self._world.invariants.happened(node_id, Cause.GROUP_MAXIMUM, Cause.NO_DEMAND)
        for node_id in listed:
            if node_id in listed[most:] or (node_id in raylets and raylets[node_id].death):
                self._call(node_id, lambda it=node_id: registry.remove(it))
        joined = [it for it in self._members(group) if it.node_id in listed and not it.drain]
        coming = sum(it not in raylets or not raylets[it].has_joined for it in listed)
        pending = self._pending(group) + self._pending_bundles(group)
        wanted = min(most, max(least, len(listed) + pending - coming))
        if (count := wanted - len(listed)) > 0:
            request_id = str(next(self._requests))
            self._call(group, lambda: registry.create(group, count, request_id))
        timeout = self._world.rays_idle_timeout(group)
        idle = [it for it in joined if self._idle_seconds(it) > timeout and not it.is_cordoned]
        for raylet in idle[: max(0, len(joined) - least)]:
            raylet.ask_to_drain(True, Cause.IDLE.value, lambda accepted: None)

    def _call(self, subject, call):
        def handle():
            with contextlib.suppress(Refused):
                call()
            return True

        if subject not in self._calls_under_way:
            self._calls_under_way.add(subject)
            self._world.network.request(handle, lambda _: self._calls_under_way.discard(subject))
