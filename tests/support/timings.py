"""Shortens the control loop's waits. ray_on_spark/control/timings.py lists them."""

import dataclasses
from unittest import mock

from ray_on_spark.control import timings


def changed_timings(**changes):
    """A context manager for every cluster of this process, also one that is already running.

    A driver's script, which never restores them, calls `changed_timings(...).start()`.
    """
    return mock.patch.object(timings, "TIMINGS", dataclasses.replace(timings.current(), **changes))
