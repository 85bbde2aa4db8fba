"""A fake clock, and what is due on it."""

import heapq
import itertools


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._due = []
        self._order = itertools.count()

    def __call__(self):
        return self.now

    def after(self, seconds, action, outage=None):
        """During `outage`, the action waits for its end."""
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action, outage))

    def run(self, until, after_each):
        while self._due and self._due[0][0] <= until:
            self.now, _, action, outage = heapq.heappop(self._due)
            if outage and outage.is_on:
                self.after(outage.until - self.now, action, outage)
            else:
                action()
                after_each()
        self.now = until


class Outage:
    def __init__(self, timeline):
        self._timeline = timeline
        self.until = 0.0

    def begin(self, seconds):
        self.until = max(self.until, self._timeline.now + seconds)

    @property
    def is_on(self):
        return self._timeline.now < self.until
