"""The cordons' own logic, against a raylet that only counts. test_sharing.py has real ones."""

from collections import Counter
from unittest import mock

import pytest

from ray_on_spark.node.head import cordons
from ray_on_spark.node.ray_compat import installation
from ray_on_spark.node.ray_compat.raylet import ComputeUsage
from tests.support.waiting import wait_until


class CountingRaylet:
    """Two CPUs. `breaks_at` is the number of a call that takes effect, but whose reply is lost."""

    def __init__(self, tasks=0, actors=0, blocked=0, breaks_at=None):
        self.blocked = blocked
        self.tasks, self.actors, self.reserved = tasks, actors, {}
        self.most_free, self._calls, self._breaks_at = 0, 0, breaks_at

    @property
    def free(self):
        return round(2 - self.tasks - self.actors - sum(self.reserved.values()), 4)

    def reservation(self, amounts):
        return object(), amounts["CPU"]

    def reserve(self, *reservations):
        if fits := self.free >= sum(amount for _, amount in reservations):
            self.reserved.update(reservations)
        self._answer()
        return fits

    def cancel(self, reservation):
        self.reserved.pop(reservation[0], None)
        self._answer()

    def compute_usage(self):
        tasks, actors = +Counter(CPU=self.tasks + self.blocked), +Counter(CPU=self.actors)
        return ComputeUsage(tasks, actors, [], [], free_cpus=max(0, self.free))

    def close(self):
        pass

    def _answer(self):
        self.most_free = max(self.most_free, self.free + self.tasks + self.actors)
        self._calls += 1
        if self._calls == self._breaks_at:
            raise ConnectionError


def cordon_of(raylet):
    return cordons.Cordon(raylet, {"total": {"CPU": 2}, "idle_seconds": 0}, lambda _: ["actor A"])


def answer_to(cordon, mode, state):
    cordon.follow(cordons.Order(1, mode))
    wait_until(lambda: cordon.answer and cordon.answer.state == state, state, timeout=10)
    return cordon.answer


@pytest.mark.parametrize("breaks_at", [None, 2, 3, 4, 5])
def test_whichever_reply_is_lost_a_raylet_gets_back_just_what_it_had(breaks_at, monkeypatch):
    monkeypatch.setattr(cordons, "_SECONDS_AFTER_AN_ERROR", 0)
    raylet = CountingRaylet(tasks=2, breaks_at=breaks_at)
    cordon = cordon_of(raylet)
    answer_to(cordon, cordons.REGARDLESS, cordons.CLOSING)
    wait_until(lambda: raylet.free == -2, "the debt", timeout=10)
    raylet.tasks = 0
    answer_to(cordon, cordons.REGARDLESS, cordons.CLEAR)
    assert raylet.free == 0
    cordon.follow(None)
    wait_until(lambda: cordon.is_lifted, "it to be lifted", timeout=10)
    assert (raylet.reserved, raylet.most_free) == ({}, 2), "with more, a real one aborts"


@pytest.mark.parametrize(
    ("mode", "work", "state", "kept_by"),
    [
        (cordons.IF_IDLE, {"actors": 2}, cordons.RESERVED, "actor A"),
        (cordons.IF_IDLE, {"actors": 1}, cordons.RESERVED, "actor A"),
        (cordons.IF_IDLE, {"blocked": 1}, cordons.RESERVED, "a task that waits for other tasks"),
        (cordons.IF_IDLE, {"actors": 1, "blocked": 1}, cordons.RESERVED, "actor A"),
        (cordons.IF_IDLE, {"actors": 1, "tasks": 1}, cordons.REFUSED, "actor A"),
        (cordons.REGARDLESS, {"actors": 1, "tasks": 1}, cordons.CLOSING, "actor A"),
    ],
)
def test_only_a_running_task_keeps_a_cordon_from_closing(mode, work, state, kept_by):
    raylet = CountingRaylet(**work)
    cordon = cordon_of(raylet)
    assert answer_to(cordon, mode, state).kept_by == kept_by
    assert raylet.free <= 0
    cordon.follow(None)


def test_a_cordon_opens_as_many_cpus_as_it_is_told_and_closes_over_their_tasks():
    raylet = CountingRaylet()
    cordon = cordon_of(raylet)
    answer_to(cordon, cordons.REGARDLESS, cordons.CLEAR)
    cordon.follow(cordons.Order(1, cordons.REGARDLESS, open_cpus=1))
    wait_until(lambda: raylet.free == 1, "one CPU", timeout=10)
    raylet.tasks = 1
    cordon.follow(cordons.Order(1, cordons.REGARDLESS))
    wait_until(lambda: raylet.free == -1, "the debt", timeout=10)
    raylet.tasks = 0
    wait_until(lambda: cordon.answer.state == cordons.CLEAR, "it to be clear", timeout=10)
    assert (raylet.free, raylet.most_free) == (0, 1)


def test_beyond_the_tested_releases_a_cordon_takes_no_credit_and_closes_once_idle(monkeypatch):
    major, minor = installation.NEWEST_TESTED
    monkeypatch.setattr(installation, "release", lambda: (major, minor + 1))
    raylet = CountingRaylet(tasks=2)
    raylet.reservation = mock.Mock(wraps=raylet.reservation)
    cordon = cordon_of(raylet)
    answer_to(cordon, cordons.REGARDLESS, cordons.CLOSING)
    wait_until(lambda: raylet.reservation.call_count > 2, "more tries", timeout=10)
    raylet.tasks = 0
    answer_to(cordon, cordons.REGARDLESS, cordons.CLEAR)
    assert raylet.free == 0
    cordon.follow(None)
    assert {it.args[0]["CPU"] for it in raylet.reservation.call_args_list} == {1}


def test_a_call_that_was_overtaken_lifts_no_cordon(monkeypatch):
    raylet = CountingRaylet()
    monkeypatch.setattr(cordons, "Raylet", lambda address: raylet)
    every = cordons.Cordons(str, list)

    def call(number, orders):
        node = {"total": {"CPU": 2}, "available": {}, "idle_seconds": 0, "activity": []}
        return every.follow(number, orders, {"a": node}).get("a"), node["available"]

    closed = (cordons.Answer(1, cordons.CLEAR), {"CPU": 2})
    wait_until(lambda: call(5, {"a": cordons.Order(1, cordons.IF_IDLE)}) == closed, "it to close")
    assert (call(4, {}), call(4, {}), raylet.free) == (closed, closed, 0)
