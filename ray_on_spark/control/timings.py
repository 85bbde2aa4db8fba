"""Every interval, delay and deadline of the control loop.

Policies read them from `ClusterState.timings`, and everything else calls `current()`. They are no
setting for users. A test shortens a wait by replacing `TIMINGS`, as tests/support/timings.py does.
"""

from __future__ import annotations

from dataclasses import dataclass

from ray_on_spark_server.registry.timings import RegistryTimings


@dataclass(frozen=True, kw_only=True)
class Timings(RegistryTimings):
    """Durations are in seconds. The base class has those of check-ins and of the back-off."""

    # --- The pace of the threads. Unlike all the others, these are read only at the start.

    # Each reading of Ray wakes the loop, so this interval matters only when the head is slow.
    loop_interval: float = 1.25
    # Ray and Spark are each read at least this often.
    read_interval: float = 1.0
    # Workers that join within one interval share one event.
    report_interval: float = 1.0

    # --- Reading Ray and Spark

    # An older reading of either engine counts as unknown.
    reading_max_age: float = 10.0
    # An older inventory of what runs on the workers is not shown.
    inventory_max_age: float = 5.0
    # A longer gap between two passes means that this process was suspended. Deadlines restart.
    suspension_gap: float = 10.0
    # Ray is read this often while slots may change hands.
    ray_read_interval_sharing: float = 0.08
    # Ray is read this often while workers are parked and neither engine has work.
    ray_read_interval_parked: float = 0.5
    # Ray is read again this soon after a new cordon, whose answer takes a few milliseconds.
    ray_read_after_cordon: float = 0.02
    # Spark is read this often while it runs the user's jobs, and always without a stage listener.
    spark_read_interval_busy: float = 0.25
    # Spark is read again this soon after a stage has begun whose tasks are not yet queued.
    spark_read_after_new_stage: float = 0.015
    # Spark is read this often while a job that is to go first is not yet in its queue.
    spark_read_until_ranked: float = 0.05
    # The executors are listed for this long after a policy last asked for them.
    list_executors_for: float = 3.0
    # A list of executors is reused for this long.
    executor_list_max_age: float = 2.0

    # --- Deadlines of a node

    # A node fails if Spark has a free slot for this long, and its task still does not check in.
    task_start_timeout: float = 300.0
    # A node fails after this much silence, counted from the second check-in that it missed.
    starting_silence_timeout: float = 60.0
    joined_silence_timeout: float = 300.0
    # A node fails if it boots for this long. Its supervisor gives up earlier, and can say more.
    boot_timeout: float = 330.0
    # A node fails if Ray does not list it for this long.
    missing_from_ray_timeout: float = 15.0
    # A drain request without an answer is sent again after this.
    drain_answer_timeout: float = 10.0
    # A stopping node has this long to clean up and end its task, before its job is cancelled.
    graceful_stop_timeout: float = 10.0
    # A stopping node is abandoned if Spark has not ended its job after this.
    job_end_timeout: float = 120.0

    # --- Finding out why a node ended

    # How long Ray has to say why it removed a node, and how long once a call to the head failed.
    ray_reason_timeout: float = 30.0
    ray_reason_timeout_after_error: float = 8.0
    # How long Spark has to learn from YARN or Kubernetes why a container went away.
    spark_reason_timeout: float = 8.0
    # How far our last reading of a node's idle time may lag behind that of Ray's autoscaler.
    idle_time_lag: float = 3.0

    # --- Adding and removing workers

    # A node that has not started is cancelled once Ray has had no demand for it for this long.
    cancel_unwanted_after: float = 3.0
    # A scale-down waits at most this long for a fresh reading of which workers are idle.
    resize_reading_timeout: float = 1.0
    # Unused default executors are released once a worker has waited this long for another kind.
    release_executors_after: float = 2.0
    # Spark is pressed for more executors once a worker's task has been queued for this long.
    backlog_after: float = 1.0
    # The cluster closes when launches have failed for this long and no worker runs. The first
    # applies if no worker has ever run and every group fails.
    launch_patience_if_none_ran: float = 10.0
    launch_patience: float = 300.0

    # --- What Spark is doing

    # Spark is done after this long without a job. It is longer than the gaps within one query.
    spark_idle_after: float = 5.0
    # Spark is also done after this long without a waiting task, as in a stream that runs on.
    spark_satisfied_after: float = 30.0
    # Slots that stay free for this long while Spark's tasks wait are slots that it cannot use.
    slot_unusable_after: float = 1.0
    # The usual gap between two stages. Ray takes no slot back sooner after giving one up.
    gap_between_stages: float = 0.5

    # --- Handing slots to Spark

    # A worker parks after this long without a task, since it is also idle between two tasks.
    park_after_idle: float = 0.15
    # The same, for a worker that was needed again at once the last time that it parked.
    park_after_idle_cautious: float = 1.0
    # A worker that has just refused to park counts as busy for this long.
    busy_after_refusal: float = 1.0
    # A worker that refused to park is asked again after this.
    park_retry_interval: float = 5.0
    # If Ray's share is not a whole number of workers, one worker and Spark alternate. This is
    # the length of Ray's turn and Spark's together.
    time_slice_period: float = 12.0
    # A turn ends this soon after the other engine gets work, if it had none when the turn began.
    turn_after_new_work: float = 0.75
    # A worker that cannot park is stopped when Spark has waited, and it has idled, this long.
    lend_after_spark_waited: float = 3.0
    lend_after_idle: float = 2.0

    # --- Getting slots back

    # If a worker has not got its slots back after this, another worker asks as well.
    return_overdue_after: float = 1.0
    # If it has not got them after this, Ray's autoscaler may add a worker instead.
    scale_up_despite_return_after: float = 3.0
    # A request for slots fails after this, if Spark has had nothing else to do.
    return_timeout: float = 60.0
    # How long Ray's load report, and its autoscaler, take to see that a worker has returned.
    load_lag_after_return: float = 0.5
    autoscaler_lag_after_return: float = 1.5
    # A worker that needs several slots waits this long for the last one, and twice as long each
    # time. The slots that it has so far are unused meanwhile.
    gather_slots_timeout: float = 30.0
    # The tasks of a worker that has parked have this long to end, before their job is cancelled.
    parked_tasks_exit_timeout: float = 1.0

    # --- Oversubscribing the cores

    # An engine that is due slots gets its share anyway once it has waited this long for them.
    oversubscribe_after: float = 2.5
    # The same for Ray, while Spark's tasks are known to wait for it.
    borrow_waiting_slot_after: float = 0.3
    # A parked worker that was let start work may go on starting it this long after the last.
    close_unused_opening_after: float = 2.0

    # --- Warnings to the user

    # The user is told what keeps the slots once Spark has waited this long.
    warn_spark_waiting_after: float = 8.0
    # While Spark makes progress, that notice is repeated at most this often.
    slots_kept_notice_interval: float = 300.0
    # The user is warned once placement groups have left a task no CPU for this long.
    warn_starved_after: float = 10.0


TIMINGS = Timings()


def current() -> Timings:
    return TIMINGS
