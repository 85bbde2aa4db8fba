"""The registry's share of the timings. The control loop's `Timings` extends it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RegistryTimings:
    """Durations are in seconds."""

    # Check-ins. A node checks in at the interval given here, or less often if all nodes together
    # would exceed the rate. A running node can wait longer than a starting one, because the
    # driver wakes it when it has an order, and the node notices by itself when the head is gone.
    starting_check_in_interval: float = 2.0
    starting_check_ins_per_second: float = 80
    running_check_in_interval: float = 5.0
    running_check_ins_per_second: float = 30
    # A running node that has nothing to report waits longer still, so an idle driver stays idle.
    idle_check_ins_per_second: float = 1.0
    longest_idle_check_in_interval: float = 30.0

    # A node measures over this long whether its work uses CPU time. It checks in when the answer
    # changes, so the time grows if all nodes together could exceed the rate.
    cpu_window: float = 0.2
    cpu_reports_per_second: float = 100

    # A node whose Spark task failed, or ran on the wrong executor, waits this long to ask again.
    pause_after_failed_claim: float = 1.0
    # An idle worker that is needed again within this time of parking was parked too soon.
    parked_too_soon_within: float = 1.0
    # A task that checks in this soon after its executor had extra cores may have started on one.
    check_in_after_extra_cores: float = 60.0

    # After failures in a group, its next worker waits 0, 2, 4, ... seconds, up to this.
    longest_backoff: float = 60.0
    # The back-off starts again from zero once the group has gone this long without a failure.
    backoff_resets_after: float = 60.0

    def check_in_intervals(self, nodes: int, is_running: bool) -> tuple[float, float]:
        """The usual interval among so many nodes, and that for a node with nothing to report."""
        if not is_running:
            at_rate = nodes / self.starting_check_ins_per_second
            return max(self.starting_check_in_interval, at_rate), 0.0
        return (
            max(self.running_check_in_interval, nodes / self.running_check_ins_per_second),
            min(self.longest_idle_check_in_interval, nodes / self.idle_check_ins_per_second),
        )
