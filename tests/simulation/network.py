"""Requests to the job server, which a bad network delivers late, twice or never."""

from tests.simulation.timeline import Outage

TIMEOUT = 4.0
LATEST = 20.0
_USUAL = 0.005
_FATES = ("on time", "on time", "late", "twice", "never", "unanswered")


class Network:
    def __init__(self, timeline, random, frozen_driver, seen):
        self.trouble = Outage(timeline)
        self._timeline = timeline
        self._random = random
        self._frozen_driver = frozen_driver
        self._seen = seen

    def request(self, handle, then):
        """`then` is called once: with what `handle` returned, or with None at the timeout."""
        timeline, frozen = self._timeline, self._frozen_driver
        fate = self._random.choice(_FATES) if self.trouble.is_on else "on time"
        self._seen["request", fate] += 1
        waiting = [then]

        def reply(answer=None):
            if waiting:
                waiting.pop()(answer)

        def deliver():
            answer = handle()
            if fate != "unanswered":
                reply(answer)

        if fate not in ("late", "never"):
            timeline.after(_USUAL, deliver, frozen)
        if fate in ("late", "twice"):
            timeline.after(self._random.uniform(0, LATEST), deliver, frozen)
        if fate != "on time" or frozen.is_on:
            timeline.after(TIMEOUT, reply)

    def datagram(self, deliver):
        if not self.trouble.is_on or self._random.random() < 0.5:
            self._timeline.after(_USUAL, deliver)
